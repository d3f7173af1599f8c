"""Writes that bump no version, and calls that a mode changes, where the trace saw none."""

import copy
import ctypes
import functools
import io
import random
import tempfile

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from passes.introspect.checksums import Comparisons, device_checksum
from passes.runtime.originals import Original
from planner import PlannerError, sliced_loss
from tests.meter import assert_same, mean_square
from tests.rig import WIDE, assert_exact, data, network, one_step, plan_for, planned, run

pytestmark = pytest.mark.filterwarnings("ignore::planner.PlanWarning")


def swap_two_rows(tensor):
    array = tensor.detach().numpy()
    array[[2, 5]] = array[[5, 2]]


def assign_but_keep_the_old(tensor):
    tensor.old = tensor.data
    tensor.data = tensor.old + 1


WRITES = {
    "data": lambda tensor: tensor.data.view(-1)[13:14].add_(1),
    "pointer": lambda tensor: ctypes.memset(tensor.data_ptr() + 52, 1, 4),
    "two rows swapped": swap_two_rows,
    "assigned": lambda tensor: setattr(tensor, "data", tensor.data + 1),
    "assigned, and the old kept": assign_but_keep_the_old,
}
PLANS = {
    "kept": {"budget": "100%", "pin": {"*": "keep", "0:tanh": "checkpoint"}},
    "recomputed": {"offload": False},
    "from the graph": {"budget": "100%", "pin": {"*": "keep", "[0-3]:sin": "checkpoint"}},
    "offloaded": {"recompute": False},
    "regions": {"regions": "modules"},
}


@functools.cache
def shared_plan(name):
    return plan_for(network(), offload_dir=tempfile.gettempdir(), **PLANS[name])


def exact_or_refused(step, plan, folder):
    """Also that the write matters: without it, the unplanned model ends otherwise."""
    expected = run(network(), step)
    assert not torch.equal(expected["grads"][0], run(network())["grads"][0])
    try:
        actual = run(shared_plan(plan).apply(network(), offload_dir=folder), step)
    except PlannerError as error:
        assert plan != "kept" and ("changed" in str(error) or "changes" in str(error))
    else:
        assert_same(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_saved_activation(write, plan, tmp_path):
    def twist(layer, h):
        out = h.cos()
        WRITES[write](h)
        return out

    def step(model, number):
        model[1].twist = twist
        return one_step(model, number)

    exact_or_refused(step, plan, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["recomputed", "regions"])
@pytest.mark.parametrize("write", ["data", "pointer", "two rows swapped"])
def test_a_small_write_to_a_weight_before_backward(write, plan):
    model = planned(network(), **PLANS[plan])
    loss = mean_square(model(data()))
    for layer in model:
        WRITES[write](layer.expand.bias)
    with pytest.raises(PlannerError, match="changed unseen"):
        loss.backward()


def test_an_assignment_to_data_that_the_trace_saw():
    def twist(layer, h):
        out = h.cos()
        h.data = h.data.sign()
        return out * h

    assert_exact(lambda: network(twist), saves=0.1)


def test_a_write_that_a_sliced_loss_would_miss():
    def loss_fn(logits, target):
        scores = logits.log_softmax(1)
        WRITES["data"](logits if target == "logits" else scores)
        return F.nll_loss(scores, torch.zeros(len(scores), dtype=torch.long))

    def gradient(function, target):
        model = network()
        function(model(data()), target).backward()
        return [weight.grad for weight in model.parameters()]

    assert_same(gradient(sliced_loss(loss_fn), "scores"), gradient(loss_fn, "scores"))
    with pytest.raises(PlannerError, match="changed unseen"):
        gradient(sliced_loss(loss_fn), "logits")


@pytest.mark.parametrize("name", ["target", "weight"])
def test_a_write_to_what_a_sliced_loss_was_given(name):
    """Backward reads the labels and the weights as they are then, just as autograd does."""

    def gradient(wrap):
        given = {"target": torch.zeros(384, dtype=torch.long), "weight": torch.ones(16)}
        loss = wrap(lambda logits: F.cross_entropy(logits, **given))((model := network())(data()))
        given[name].numpy()[0] += 1
        loss.backward()
        return [weight.grad for weight in model.parameters()]

    assert_same(gradient(sliced_loss), gradient(lambda function: function))


def test_a_region_draws_from_python_once_on_a_new_path():
    def step(model, number):
        model[1].twist = lambda layer, h: drawn.append(random.random()) or h * drawn[-1]
        drawn.clear()
        return [one_step(model, number).detach(), list(drawn)]

    drawn = []
    assert_same(run(planned(network(), regions="modules"), step), run(network(), step))


TARGETS = torch.arange(384) % WIDE
CHANGED_BY_A_MODE = {
    "derivative": lambda h: torch.autograd.grad(h.prod(1).sum(), h, create_graph=True)[0],
    "broadcasts a constant": lambda h: (torch.ones(1, 96, 96) @ h.view(4, 96, -1)).view_as(h),
    "weights and smoothing": lambda h: (
        h * F.cross_entropy(h, TARGETS, torch.ones(WIDE), label_smoothing=0.1)
    ),
}


@pytest.mark.parametrize("name", CHANGED_BY_A_MODE)
def test_a_call_that_the_mode_would_change_is_refused_on_a_new_path(name):
    model = planned(network())
    model[1].twist = lambda layer, h: CHANGED_BY_A_MODE[name](h)
    with pytest.raises(PlannerError, match=f"1 computes .*{name}"):
        model(data())


def test_the_same_ops_in_calls_of_their_own_are_not_refused():
    def step(model, number):
        model[1].twist = lambda layer, h: torch.ones(1, 384, 384).squeeze(0) @ h
        return one_step(model, number)

    assert_same(run(planned(network()), step), run(network(), step))


@pytest.mark.parametrize("nbytes", [7, 4000, 8 * 1021, 8 * 50_001, 2 * 3_000_001, 8 * 4_500_007])
def test_a_gpus_checksum_covers_every_byte_and_its_place(nbytes):
    flat = torch.randint(256, (nbytes,), dtype=torch.uint8)

    def of(tensor):
        return int(device_checksum(tensor.untyped_storage(), nbytes))

    assert of(flat) == of(flat.clone()) != of(flat.roll(min(8, nbytes - 1)))
    for at in (0, nbytes // 2, nbytes - 1):
        other = flat.clone()
        other[at] ^= 128
        assert of(other) != of(flat)


@pytest.mark.parametrize("count", [2, 1000, 2048, 4096, 1 << 16, 50_002, 4_500_006])
@pytest.mark.parametrize(("dtype", "stride"), [(torch.float64, 1), (torch.float32, 2)], ids=str)
def test_a_gpus_checksum_sees_an_even_number_of_flipped_signs(count, dtype, stride):
    values = torch.rand(count * stride, dtype=dtype, generator=torch.Generator().manual_seed(0))
    storage = values.untyped_storage()
    before = int(device_checksum(storage, storage.nbytes()))
    values[stride - 1 :: stride].neg_()
    after = int(device_checksum(storage, storage.nbytes()))
    assert after != before


def test_a_gpus_comparisons_raise_before_backward_returns():
    x, comparisons = torch.ones(3, requires_grad=True), Comparisons()

    def compare(_):
        for n in (0, 1, 0):
            comparisons.compare(torch.tensor(0), torch.tensor(n), lambda n=n: PlannerError(n))

    x.register_hook(compare)
    with pytest.raises(PlannerError, match="1"):
        x.sum().backward()


def test_a_watched_tensor_can_be_copied_and_saved():
    x = nn.init.normal_(torch.empty(9))
    original = Original.of(x, x.untyped_storage(), is_an_input=False)
    torch.save([x, x.untyped_storage()], file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0], copy.deepcopy(x))
    before = original.checksum()
    del x
    assert original.storage is None and original.checksum() == before
