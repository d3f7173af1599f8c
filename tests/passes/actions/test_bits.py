"""Masks as bits, and above all those that are packed by value once their module has returned."""

import pytest
import torch
from torch.nn import functional as F

from passes.actions.bits import PackedMask
from planner import PlannerError, analyze
from tests.meter import allocator_levels, assert_same, mean_square
from tests.rig import LAYERS, ROWS, WIDE, data, network, one_step, plan_for, run

pytestmark = pytest.mark.filterwarnings("ignore::planner.PlanWarning")
FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
MASKS = [f"{layer}:empty_like" for layer in range(LAYERS - 1)]


def bytes_of(storage, nbytes):
    return bytes(storage.tolist()[:nbytes])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("count", "share"), [(1, 1), (13, 0.5), (64, 0), (4099, 0.001)])
@pytest.mark.parametrize("scale", [1 / 0.9, -0.0, float("nan")])
def test_two_values_come_back_with_their_bits(dtype, count, share, scale):
    chosen = torch.rand(count, generator=torch.Generator().manual_seed(count)) < share
    mask = torch.zeros(count, dtype=dtype).masked_fill_(chosen, scale)
    again = PackedMask.if_two_valued(mask).unpack().untyped_storage()
    assert bytes_of(again, mask.nbytes) == bytes_of(mask.untyped_storage(), mask.nbytes)


@pytest.mark.parametrize("where", [0, 70, 1 << 17, -1])
@pytest.mark.parametrize("third", [-0.0, 1.0, 3.0])
def test_a_third_value_is_seen_anywhere(where, third):
    mask = 2.0 * (torch.arange((1 << 18) + 3) % 2)
    assert PackedMask.if_two_valued(mask)
    mask[where] = third
    assert PackedMask.if_two_valued(mask) is None


def dropout(layer, h):
    return F.dropout(h.relu(), 0.3)


def by_hand(layer, h):
    layer.mask = torch.empty_like(h).bernoulli_(0.7).div_(0.7)
    product = h.relu() * layer.mask
    if not getattr(layer, "keeps_mask", False):
        del layer.mask
    return product


def packing(twist):
    model = network(twist)
    pin = {"*": "keep", "[0-2]:empty_like": "checkpoint", "[12]:mul": "checkpoint"}
    plan = plan_for(model, "100%", pin=pin)
    # The pins leave the solver a choice between bits and drawing again.
    assert [d.node for d in plan.decisions if d.details.get("as_bits") and d.grad_fn] == MASKS
    return plan.apply(model)


def twice(model, number):
    loss = mean_square(model(data(number, ROWS - 3 * number)))
    loss.backward(retain_graph=True)
    loss.backward()


@pytest.mark.parametrize("step", [one_step, twice])
def test_dropout_runs_unrecorded_and_is_exact(step, adopted):
    assert_same(run(packing(dropout), step), run(network(dropout), step))
    assert sorted(adopted) == sorted(3 * [*MASKS, "1:mul", "2:mul"])


def test_the_masks_and_their_products_are_freed():
    def held(model):
        outputs, batch = [], data()
        return allocator_levels(lambda: outputs.append(model(batch)))[-1]

    mask_bytes = 4 * ROWS * WIDE
    freed = held(network(dropout)) - held(packing(dropout))
    assert freed == 3 * (mask_bytes - mask_bytes / 32) + 2 * mask_bytes


FACTORS = {
    "of many values": torch.rand_like,
    "a weight": lambda h: torch.nn.Parameter(torch.ones_like(h)),
    "shared with NumPy": lambda h: torch.from_numpy(torch.ones_like(h).numpy()),
    "broadcast": lambda h: torch.ones(1).expand_as(h),
    "a number": lambda h: 2,
}


@pytest.mark.parametrize("factor", FACTORS)
def test_a_factor_that_is_no_mask_any_more_is_kept(factor, adopted):
    def step(model, number):
        model[1].twist = lambda layer, h: h.relu() * FACTORS[factor](h)
        return one_step(model, number)

    assert_same(run(packing(dropout), step), run(network(dropout), step))
    assert "0:empty_like" in adopted and "1:empty_like" not in adopted


def test_an_unseen_write_to_a_mask_that_python_still_holds_is_an_error():
    model = packing(by_hand)
    model[0].keeps_mask = True
    loss = mean_square(model(data()))
    model[0].mask.data[5, 5] = 7
    with pytest.raises(PlannerError, match="0:empty_like for backward gave other values"):
        loss.backward()


def test_a_write_before_the_module_returns_is_still_autograds_error():
    def overwritten(layer, h):
        product = h.relu() * (mask := torch.ones_like(h))
        mask.mul_(2)
        return product

    model = packing(dropout)
    model[0].twist = overwritten
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        one_step(model, 0)


def test_a_mask_counts_as_one_record_though_three_ops_make_it():
    pin = {"*": "keep", "[0-2]:empty_like": "checkpoint"}
    analysis = analyze(network(dropout), data(), loss_fn=mean_square, optimizer="none", pin=pin)
    assert [d.node for d in analysis.plan("100%").decisions if d.details.get("as_bits")] == MASKS
    assert analysis.search.fastest(10**9).outcome.records == len(MASKS)
