"""The monitor reads only some nodes of a graph that it knows, and must never fall short."""

import random

import pytest
import torch

from passes.introspect.graph_size import counted, result_bytes
from passes.runtime.monitor.sizes import SizeReader
from passes.torch_compat.autograd import autograd_nodes, next_sequence_number, ops_from


def read(reader, output):
    """What the reader says, and what each node says itself."""
    nodes, edges = ops_from([output.grad_fn], 0)
    return reader.sizes(nodes, edges)[0], result_bytes(counted(nodes))


def leaf(*shape):
    return torch.ones(shape, requires_grad=True)


def gated(rows, other_rows, width=8):
    gate = (leaf(other_rows, 4) @ leaf(4, width)).view(-1, width).sigmoid()
    return (gate * (leaf(rows, 4) @ leaf(4, width))).sum()


def knowing(build):
    reader = SizeReader()
    for _ in range(2):
        read(reader, build())
    return reader


def test_a_chain_is_read_at_its_end_alone(monkeypatch):
    def counting(nodes):
        nodes = list(nodes)
        seen.extend(type(node).__name__ for node in nodes)
        return result_bytes(nodes)

    reader, seen = knowing(lambda: gated(6, 6)), []
    monkeypatch.setattr("passes.runtime.monitor.sizes.result_bytes", counting)
    said, true = read(reader, gated(5, 5))
    assert said == true == [4, *4 * [5 * 8 * 4]]
    assert seen == ["SumBackward0", "MulBackward0"]


@pytest.mark.parametrize(
    ("known", "later"),
    [((6, 1), (5, 1)), ((6, 1), (6, 6)), ((6, 6), (7, 7)), ((1, 1), (9, 1)), ((6, 6), (0, 1))],
    ids=["broadcast", "no longer broadcast", "larger", "newly broadcast", "an empty result"],
)
def test_a_change_in_any_node_is_read(known, later):
    said, true = read(knowing(lambda: gated(*known)), gated(*later))
    assert said == true


def test_the_same_ops_with_other_edges_are_read_again():
    def build(is_swapped, size):
        first, second = leaf(4).exp(), leaf(size).exp()
        return torch.cat([first, second, (first if is_swapped else second).neg()])

    said, true = read(knowing(lambda: build(False, 4)), build(True, 2))
    assert said == true


@pytest.mark.parametrize("seed", range(20))
def test_no_node_of_a_random_graph_is_larger_than_is_said(seed):
    ops = [
        *(torch.add, torch.mul, torch.div),
        lambda a, b: a.tanh(),
        lambda a, b: a.t().clone().t(),
        lambda a, b: a.sum(0, keepdim=True),
        lambda a, b: a[:1],
        lambda a, b: a @ (b.t() @ b),
    ]
    reader, shapes = SizeReader(), random.Random(seed)
    for _ in range(12):
        wiring, rows, width = random.Random(seed), shapes.randint(0, 5), shapes.randint(1, 4)
        made = [leaf(shapes.choice([1, rows, rows]), width).exp() for _ in range(3)]
        for _ in range(10):
            made.append(wiring.choice(ops)(wiring.choice(made), wiring.choice(made)))
        said, true = read(reader, torch.cat(made[-3:]))
        assert all(own <= bound for own, bound in zip(true, said, strict=True))


@pytest.mark.parametrize("discards_one", [False, True])
@pytest.mark.parametrize("weight", [lambda w: w, torch.exp, lambda w: w.exp().t().sin()])
def test_every_op_is_found_though_transposes_are_followed_last(weight, discards_one):
    x, w, first = leaf(3, 4), leaf(4, 4), next_sequence_number()
    if discards_one:
        x.cos()
    output = (x @ weight(w).t()).sum()
    ops = {node for node in autograd_nodes([output]) if not hasattr(node, "variable")}
    assert set(ops_from([output.grad_fn], first)[0]) == ops
