"""A mask that is drawn straight into bits is torch's own, and so is the generator afterwards."""

import math

import pytest
import torch
from torch.nn import functional as F

from cost_models.call import TensorSpec
from passes.actions.bits import draws
from planner import optimize
from tests.meter import allocator_peak, assert_same, mean_square
from tests.rig import LAYERS, NARROW, ROWS, WIDE, data, network, one_step, plan_for, run

FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
PIN = {"*": "keep", "[0-2]:empty_like": "checkpoint"}


@pytest.fixture
def drawn(monkeypatch):
    """The shape of each mask that is drawn from the default generator."""
    shapes, draw = [], draws.draw

    def noting(mask, probability, generator=None):
        shapes.extend([] if generator else [mask.shape])
        return draw(mask, probability, generator)

    monkeypatch.setattr(draws, "draw", noting)
    return shapes


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [1 << 14, 1 << 16, (1 << 17) + 13])
@pytest.mark.parametrize("probability", [0.0, 1e-3, 1 / 3, 0.9, 1.0])
def test_the_mask_its_bits_and_the_generator_are_torchs(dtype, count, probability):
    def outcome(fill):
        torch.manual_seed(count)
        torch.randn(3), torch.rand(1)  # These leave a spare normal sample, and an odd position.
        made = fill(mask := torch.full((count,), 7, dtype=dtype), probability)
        return mask, made if isinstance(made, torch.Tensor) else made.unpack()[:count], rng()

    rng = torch.get_rng_state
    assert_same(outcome(draws.draw), outcome(torch.Tensor.bernoulli_))


@pytest.mark.parametrize("seed", range(8))
def test_a_probability_next_to_a_draw_falls_on_torchs_side(seed):
    def first(fill, probability):
        torch.manual_seed(seed)
        fill(mask := torch.empty(9), probability)
        return mask[0].item()

    torch.manual_seed(seed)
    edge = torch.rand(1, dtype=torch.float64).item()
    for fill in draws.draw, torch.Tensor.bernoulli_:
        assert [first(fill, p) for p in (edge, math.nextafter(edge, 1))] == [0, 1]


STOCK = torch.Tensor.bernoulli_
OTHER_KERNELS = {
    "rounds the probability": lambda x, p, **k: STOCK(x, torch.tensor(p).item(), **k),
    "includes the edge": lambda x, p, **k: STOCK(x, math.nextafter(p, 1), **k),
    "draws floats": lambda x, p, **k: x.copy_(torch.rand(x.shape, **k) < p),
    "draws once more": lambda x, p, **k: (STOCK(x, p, **k), torch.rand(1, **k)),
}


@pytest.mark.parametrize("kernel", OTHER_KERNELS)
def test_a_build_that_draws_in_another_way_is_found_out(kernel, monkeypatch):
    before = torch.get_rng_state()
    assert draws._draws_as_torch_does.__wrapped__(torch.float32)
    monkeypatch.setattr(torch.Tensor, "bernoulli_", OTHER_KERNELS[kernel])
    assert not draws._draws_as_torch_does.__wrapped__(torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("probability", [-0.1, 1.5, math.nan])
def test_a_probability_out_of_range_is_left_to_torchs_error(probability):
    mask = TensorSpec.contiguous([1 << 16], torch.float32)
    assert draws.can_draw(mask, (0.3,), {}) and not draws.can_draw(mask, (probability,), {})


def dropout(layer, h):
    return F.dropout(h, 0.3)


def on_the_tape(twist):
    """Its masks are held as bits."""
    plan = plan_for(model := network(twist), "100%", pin=PIN)
    assert sum(bool(d.details.get("as_bits")) for d in plan.decisions) == LAYERS - 1
    layout = plan.layout.model_copy(update={"drop_on_return": (), "drop_together": ()})
    return plan.model_copy(update={"layout": layout, "budget_bytes": 10**9}).apply(model)


def own_generator(layer, h):
    return h * torch.empty_like(h).bernoulli_(0.7, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize(
    ("twist", "is_drawn"),
    [
        (dropout, True),
        (lambda layer, h: F.dropout(h.t(), 0.3).t(), False),
        (lambda layer, h: h * torch.empty_like(h).bernoulli_(torch.tensor(0.7)), False),
        (own_generator, False),
    ],
    ids=["dropout", "transposed", "a tensor of probabilities", "its own generator"],
)
def test_training_is_exact_whoever_draws(twist, is_drawn, drawn):
    assert_same(run(on_the_tape(twist)), run(network(twist)))
    assert len(drawn) == 3 * (LAYERS - 1) * is_drawn


@pytest.mark.parametrize(("rows", "is_recorded"), [(ROWS, False), (32 * ROWS, True)])
def test_only_a_large_mask_is_worth_recording_its_module(rows, is_recorded, drawn):
    model, batch = network(dropout), data(rows=rows)
    plan = optimize(model, batch, "100%", loss_fn=mean_square, optimizer="none", pin=PIN)
    plan.apply(model)
    resident = batch.nbytes + sum(weight.nbytes for weight in model.parameters())
    peak = resident + allocator_peak(lambda: mean_square(model(batch)).backward())
    assert len(drawn) == (LAYERS - 1) * is_recorded
    assert peak <= plan.predicted_peak_bytes


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(NARROW, WIDE), torch.nn.Dropout(0.3)

    def forward(self, x):
        return x + self.dropout(self.linear(x).add(1).square())[:, :NARROW]


@pytest.mark.parametrize("sum_is", ["keep", "checkpoint"])
def test_a_smaller_one_is_worth_it_where_the_module_around_is_recorded(sum_is, drawn):
    """No node holds the operands of a sum, so only the tape can drop it."""
    model, batch = torch.nn.Sequential(Residual(), Residual()), data(rows=10 * ROWS)
    pin = {"*": "keep", "0.dropout:empty_like": "checkpoint", "0:add": sum_is}
    optimize(model, batch, "100%", loss_fn=mean_square, optimizer="none", pin=pin).apply(model)
    mean_square(model(batch)).backward()
    assert len(drawn) == (sum_is == "checkpoint")


def test_no_mask_is_packed_where_all_fit(drawn):
    model = network(dropout)
    optimize(model, data(rows=32 * ROWS), "100%", loss_fn=mean_square, optimizer="none").apply(
        model
    )
    one_step(model, 0)
    assert not drawn
