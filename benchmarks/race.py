"""Measure every contender on one model."""

import functools
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from planner import BudgetError
from planner.analysis import Analysis
from planner.calibrate import calibrate_here
from planner.hardware import save_hardware
from planner.measurement import Loop
from planner.options import Options

from . import peers
from .timing import WARM_UP, ratio, time_sliced

THIRDS = {"a third of the blocks": 1, "two thirds": 2, "all blocks": 3}
COMPILER_SHARES = (0.7, 0.4)


@dataclass(eq=False)
class Contender:
    workload: object
    predicted: float | None = None
    gradients: str | None = None

    def step(self):
        """Returns the gradients, and whether backward drew random numbers."""
        torch.manual_seed(1)
        loss = self.workload.loss(self.workload.forward())
        state = torch.get_rng_state()
        loss.backward()
        gradients = [p.grad for p in self.workload.model.parameters() if p.grad is not None]
        self.workload.model.zero_grad()
        return gradients, not torch.equal(state, torch.get_rng_state())

    @functools.cached_property
    def peak(self):
        self.step()  # Compilers do their work here.
        optimizer = torch.optim.AdamW(self.workload.model.parameters(), lr=0)
        return Loop(self.workload, [optimizer], release_casts=lambda: None).peak_bytes()

    def compare_gradients(self, expected):
        gradients, redrew = self.step()
        is_equal = all(map(torch.equal, gradients, expected))
        self.gradients = "wrong" if redrew else "equal" if is_equal else "not bitwise"


def _peer(build, change, *args):
    workload, blocks = build()
    change(blocks, *args)
    return Contender(workload)


def eager_race(build, rounds, compilers):
    def first(blocks, thirds):
        peers.whole_blocks(blocks[: round(len(blocks) * thirds / 3)])

    rivals = {name: _peer(build, first, thirds) for name, thirds in THIRDS.items()}
    rivals["selective"] = _peer(build, peers.selective)
    if compilers:
        for share in COMPILER_SHARES:
            unfused = "aot_eager_decomp_partition"
            rivals[f"compile {share}"] = _peer(build, peers.compiled, share, unfused)
        rivals["inductor 0.4"] = _peer(build, peers.compiled, 0.4, "inductor")
    return _race(build, rivals, rounds)


def compiled_race(build, rounds):
    """Everyone's blocks are compiled with Inductor, also those of the unplanned step."""

    def first(blocks, thirds):
        count = round(len(blocks) * thirds / 3)
        peers.compiled_checkpoints(blocks[:count])
        peers.compiled(blocks[count:], 1.0, "inductor")

    def compiled():
        workload, blocks = build()
        first(blocks, 0)
        return workload, blocks

    torch.compiler.reset()
    rivals = {name: _peer(build, first, thirds) for name, thirds in THIRDS.items()}
    for share in COMPILER_SHARES:
        rivals[f"inductor {share}"] = _peer(build, peers.compiled, share, "inductor")
    return _race(compiled, rivals, rounds)


def _race(build, rivals, rounds):
    plain = Contender(build()[0])
    ours_at = _planner(build)
    pairs = {name: (rival, ours_at(rival.peak)) for name, rival in rivals.items()}
    pairs["min"] = None, ours_at("min")
    everyone = [plain, *(each for pair in pairs.values() for each in pair if each)]
    expected, _ = plain.step()
    for contender in everyone:
        assert contender.peak  # Measuring it warms the contender up.
        contender.compare_gradients(expected)
    rows = [{"peer": name} | _heat(plain, *pair, rounds) for name, pair in pairs.items()]
    return {"peak_bytes": plain.peak, "rounds": rounds, "rows": rows}


def _heat(plain, rival, ours, rounds):
    runners = [each for each in (rival, ours) if each]
    base, *times = time_sliced([each.step for each in (plain, *runners)], rounds)
    seconds = dict(zip(runners, times, strict=True))

    def figures(contender):
        return contender and {
            "peak": round(contender.peak / plain.peak, 4),
            "time": ratio(seconds[contender], base),
            "predicted": contender.predicted,
            "gradients": contender.gradients,
        }

    return {
        "unplanned_seconds": round(statistics.median(base), 3),
        "theirs": figures(rival),
        "ours": figures(ours),
        "ours_over_theirs": rival and ours and ratio(seconds[ours], seconds[rival]),
    }


def _planner(build):
    workload = build()[0]
    with tempfile.TemporaryDirectory() as folder:
        hardware = Path(folder, "here.yaml")
        save_hardware(calibrate_here(workload.device, workload), hardware)
        analysis = Analysis(workload, Options(hardware=hardware))

    def ours_at(budget):
        try:
            plan = analysis.plan(budget)
        except BudgetError:
            return None
        contender = Contender(build()[0], plan.predicted_overhead)
        plan.apply(contender.workload.model)
        for _ in range(WARM_UP - 1):
            contender.step()
        assert contender.peak <= plan.budget_bytes
        return contender

    return ours_at
