"""What the host pays to follow a plan, fitted to two plans for one reference stack."""

import statistics
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from passes.devices.base import Device
from passes.ir.errors import PlanWarning
from passes.ir.names import numbered

from .api import optimize
from .measurement import now

_BLOCKS, _LINKS = 8, 6
_WARM_UP, _ROUNDS = 5, 21
# A dropped node is priced three times: its op is recorded, its save hooked, and the op replayed.
_RECORDS_PER_NODE = 3


class _Chain(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear, self.scale = nn.Linear(width, width), nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        h = self.linear(x)
        for _ in range(_LINKS + 1):  # Each product saves the one before.
            h = h * self.scale
        return h + x


def host_seconds(
    device: Device, op_clock: Callable[[Callable[[], object]], float]
) -> dict[str, float]:
    """One plan drops each chain, for one long replay. The other drops every second link."""
    # On a CPU, ops of a real size drive Python out of the caches. A GPU's would hide the host.
    x = torch.randn(96, 256) if device.kind.is_host else torch.randn(4, 8)
    links = range(1, _LINKS + 1)
    models = [_stack(x, dropped) for dropped in (range(0), links, links[::2])]
    rounds = [[_step_seconds(m, x, device) for m in models] for _ in range(_WARM_UP + _ROUNDS)]
    whole, alternate = (
        statistics.median(each[side] - each[0] for each in rounds[_WARM_UP:]) / _BLOCKS
        for side in (1, 2)
    )
    op_seconds = op_clock(partial(torch.mul, x, x[0])) if device.kind.is_host else 0.0
    return split_seconds(whole, alternate, op_seconds)


def split_seconds(whole: float, alternate: float, op_seconds: float) -> dict[str, float]:
    """From what each plan adds to a block. Noise cannot make either constant negative."""
    region = max(0.0, (2 * alternate - whole) / (_LINKS - 1))
    record = max(0.0, (whole - region) / _LINKS - op_seconds) / _RECORDS_PER_NODE
    return {"record_seconds": record, "region_seconds": region}


def _stack(x: Tensor, dropped: range) -> nn.Module:
    model = nn.Sequential(*(_Chain(x.shape[1]) for _ in range(_BLOCKS)))
    if not dropped:
        return model
    nodes = [f"{n}:{numbered('mul', link, '#')}" for n in range(_BLOCKS) for link in dropped]
    pin = {"*": "keep"} | dict.fromkeys(nodes, "checkpoint")
    with warnings.catch_warnings(action="ignore", category=PlanWarning):  # Of guessed rates.
        plan = optimize(model, x, "100%", loss_fn=torch.sum, optimizer="none", pin=pin)
    # The solver may keep a pinned node for replays to start from, and the fit counts on each.
    exact = (d.model_copy(update={"action": pin.get(d.node, "keep")}) for d in plan.decisions)
    plan.model_copy(update={"decisions": tuple(exact)}).apply(model)
    return model


def _step_seconds(model: nn.Module, x: Tensor, device: Device) -> float:
    start = now(device)
    model(x).sum().backward()
    seconds = now(device) - start
    model.zero_grad()
    return seconds
