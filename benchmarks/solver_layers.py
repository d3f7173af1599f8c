"""What each layer of search gains: predicted figures with that layer switched off.

python -m benchmarks.solver_layers
"""

import statistics
from unittest import mock

import torch
from torch import nn

from passes.solve import Work, candidates, greedy, nesting, selection, similar_spans, solver
from passes.solve.search import Search
from planner import analyze

from .models import MODELS
from .planning import unequal

LAYERS = {
    "The ILP over nodes (greedy instead)": (
        candidates,
        "pareto_front",
        lambda s, *_: greedy.greedy_front(s.problem),
    ),
    "Pareto fronts for spans of 2 to 4 segments": (
        candidates,
        "_FRONT_POINTS",
        candidates._FRONT_POINTS[:1],
    ),
    "Local search": (candidates, "local_search", lambda *_: []),
    "Rebuilding nodes twice": (nesting, "_descend", lambda *_: []),
    "Spans of over 4 segments": (candidates, "_long_lengths", lambda _: []),
    "CP-SAT over the fronts (its hint alone)": (
        solver,
        "select",
        lambda fronts, turn, budget, _, *rest: selection.select(
            fronts, turn, budget, Work(0), *rest
        ),
    ),
    "Sharing a front among similar spans": (similar_spans, "_MOST_RATIO", 1),
    "Steering by the simulator": (solver, "_ATTEMPTS", 1),
}


def analyses():
    for build in MODELS.values():
        workload, _ = build()
        yield analyze(workload.model, workload.kwargs or workload.args, loss_fn=workload.loss_fn)
    with torch.device("meta"):
        for width, depth in ((256, 200), (8192, 48)):
            blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
            model, batch = nn.Sequential(*blocks), torch.empty(1 << 15, width)
            host = {"host_budget": 30 * batch.nbytes if width > 256 else 0}
            yield analyze(model, batch, hardware="h100", optimizer="none", **host)
    yield analyze(*unequal(12), optimizer="none")


def figures(space, floor=None):
    """The least peak, and the extra time at four budgets above the least of the whole solver."""
    search = Search(space, 30, lambda *_: None)
    floor, top = floor or search.lowest.peak, search.baseline.peak
    budgets = (int(floor + (top - floor) * share) for share in (0.75, 0.5, 0.25, 0.1))
    return search.lowest.peak, [search.fastest(budget).seconds for budget in budgets]


if __name__ == "__main__":
    settings = [analysis.search.space for analysis in analyses()]
    whole = list(map(figures, settings))
    print("| Without | Extra time, median | Worst | Least peak, worst |\n| --- | --- | --- | --- |")
    for name, patch in LAYERS.items():
        times, peaks = [], []
        for space, (floor, seconds) in zip(settings, whole, strict=True):
            with mock.patch.object(*patch):
                least, slower = figures(space, floor)
            times += [a / b - 1 for a, b in zip(slower, seconds, strict=True)]
            peaks.append(least / floor - 1)
        cells = (f"{n:+.1%}" for n in (statistics.median(times), max(times), max(peaks)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
