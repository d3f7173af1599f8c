"""The recorder calls some ops through torch's Python bindings."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from passes.torch_compat.ops import BINDINGS

aten = torch.ops.aten
X = torch.arange(9.0).view(3, 3)
CALLS = [
    *((op, (X,), {}) for op in (aten.neg, aten.relu, aten.silu, aten.t, aten.clone, aten.gelu)),
    (aten.add.Tensor, (X, X), {"alpha": 2}),
    (aten.add.Tensor, (X, 1.5), {}),
    (aten.mul.Tensor, (X, 2), {}),
    (aten.mul.Tensor, (0.5, X), {}),
    (aten.addmm, (X[0], X, X), {"beta": 2, "alpha": 3}),
    (aten.bmm, (X[None], X[None]), {}),
    (aten.mm, (X, X), {}),
    (aten.cat, ([X, X], -1), {}),
    (aten.clone, (X.t(),), {"memory_format": torch.contiguous_format}),
    (aten.expand, (X, [2, 3, 3]), {"implicit": True}),
    (aten.gelu, (X,), {"approximate": "tanh"}),
    (aten.permute, (X, [1, 0]), {}),
    (aten.transpose.int, (X, 0, -1), {}),
    (aten.unsqueeze, (X, 1), {}),
    (aten.view, (X[:1, :1], []), {}),
]
CALLS = [(getattr(op, "default", op), args, kwargs) for op, args, kwargs in CALLS]


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def test_each_binding_is_tried():
    assert {op for op, _, _ in CALLS} == set(BINDINGS)


@pytest.mark.parametrize(("op", "args", "kwargs"), CALLS)
def test_a_binding_calls_just_its_op(op, args, kwargs):
    with Seen() as seen:
        result = BINDINGS[op](*args, **kwargs)
    expected = op(*args, **kwargs)
    assert seen.ops == [op]
    assert torch.equal(result, expected) and result.stride() == expected.stride()
