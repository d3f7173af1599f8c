"""Both ILPs against brute force, which prices every choice with the simulator."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from passes.ir.actions import Choice
from passes.simulate import evaluate
from passes.simulate.references import simulate
from passes.solve import Work, similar_spans
from passes.solve.pareto import NodeIlp
from passes.solve.segments import Segments
from passes.solve.selection import Candidate, least_peak, select
from planner import analyze, optimize
from tests import models

pytestmark = pytest.mark.full_search


class RandomGraph(nn.Module):
    def __init__(self, rng, size):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(64, 64) for _ in range(size))
        kinds = ["mm", "sin", "tanh", "mul", "add"]
        self.steps = [(rng.choice(kinds), rng.randrange(n + 1)) for n in range(size)]
        self.steps[0] = ("mm", 0)

    def forward(self, x):
        made = [x]
        for (kind, other), weight in zip(self.steps, self.weights, strict=True):
            operands = {"mm": [weight], "mul": [made[other]], "add": [made[other]]}.get(kind, [])
            made.append(getattr(torch, kind)(made[-1], *operands))
        return made[-1].sum()


def random_step(number, folder):
    model = RandomGraph(random.Random(number), size=6)
    return analyze(model, torch.randn(4096, 64), optimizer="none", offload_dir=folder).search


def every_choice(problem):
    return itertools.product(*([Choice(how) for how in node.allowed] for node in problem.nodes))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(12))
def test_the_node_ilp_finds_the_least_time_for_every_amount_held(number, tmp_path):
    space = random_step(number, tmp_path).space
    problem, turn = space.lowered({}).problem, space.trace.backward_start

    def price(choices):
        outcome = simulate(problem, choices)
        return int(outcome.profile()[turn]), outcome.seconds

    everything = [price(choices) for choices in every_choice(problem)]
    ilp = NodeIlp(problem, turn)
    assert ilp.least_held(Work(10)) == min(held for held, _ in everything)
    for limit in {held for held, _ in everything}:
        held, seconds = price(ilp.fastest(limit, Work(10))[0])
        assert held <= limit
        assert seconds == pytest.approx(min(s for h, s in everything if h <= limit), abs=1e-7)


@pytest.mark.parametrize("number", range(30))
def test_the_selection_ilp_finds_the_fastest_cover_that_fits(number):
    rng, segments, turn = random.Random(number), 4, 30
    candidates = [
        Candidate(first, end, rng.randrange(40), rng.randrange(20, 70), rng.randrange(20) / 1000)
        for first in range(segments)
        for end in range(first + 1, min(segments, first + 2) + 1)
        for _ in range(3)
    ]

    def covers(segment=0, held=0):
        if segment == segments:
            yield held + turn, 0.0
        for candidate in (candidate for candidate in candidates if candidate.first == segment):
            for peak, seconds in covers(candidate.end, held + candidate.held):
                yield max(peak, held + candidate.peak), seconds + candidate.seconds

    everything = list(covers())
    floor = least_peak(candidates, turn)[0]
    assert floor == min(peak for peak, _ in everything)
    for budget in range(floor, floor + 60, 7):
        picked = select(candidates, turn, budget, Work(10), 10).candidates
        assert least_peak(picked, turn)[0] <= budget
        best = min(seconds for peak, seconds in everything if peak <= budget)
        assert sum(candidate.seconds for candidate in picked) == pytest.approx(best)


@pytest.mark.parametrize("number", range(8))
def test_a_deep_selection_is_near_the_fastest_where_costs_span_magnitudes(number):
    rng, depth = random.Random(number), 200
    # Halving what a block holds is nearly free, and each byte beyond that is dear.
    pareto_front = [(rng.randrange(150, 300), rng.uniform(0, 0.01)) for _ in range(4)]
    pareto_front += [(rng.randrange(150), rng.uniform(1, 10)) for _ in range(4)]
    budget = depth * (2 + min(held for held, _ in pareto_front[:4]))
    least = np.zeros(budget + 1)  # The least time so far, for each number of bytes.
    for _ in range(depth):
        shifted = (np.pad(least, (held, 0), constant_values=np.inf) + s for held, s in pareto_front)
        least = np.min([each[: budget + 1] for each in shifted], axis=0)

    candidates = [
        Candidate(n, n + 1, held, held, s) for n in range(depth) for held, s in pareto_front
    ]
    picked = select(candidates, 0, budget, Work(0), 0).candidates
    assert sum(candidate.held for candidate in picked) <= budget
    assert sum(candidate.seconds for candidate in picked) == pytest.approx(least[-1], rel=0.02)


def test_the_selection_ilp_beats_its_hint_where_the_hosts_memory_binds_too():
    """With two limits the hint is only a heuristic, so these need CP-SAT's own answer."""
    improved = 0
    for rng in map(random.Random, range(40)):

        def offer(first, rng=rng):
            held, seconds, host = rng.randrange(40), rng.randrange(50) / 1000, rng.randrange(1, 30)
            return Candidate(first, first + 1, held, held, seconds, host_bytes=host)

        menus = [[Candidate(n, n + 1, 0, 0, 0.1), *(offer(n) for _ in range(4))] for n in range(5)]
        best = min(
            sum(each.seconds for each in picked)
            for picked in itertools.product(*menus)
            if sum(c.held for c in picked) <= 70 and sum(c.host_bytes for c in picked) <= 50
        )
        solved, hinted = (
            sum(
                each.seconds
                for each in select([*itertools.chain(*menus)], 0, 70, Work(work), 10, 50).candidates
            )
            for work in (10, 0)
        )
        assert solved == pytest.approx(best, rel=0.005)
        improved += hinted > 1.01 * solved
    assert improved >= 3


@pytest.mark.slow
@pytest.mark.parametrize("number", range(12))
def test_the_whole_search_matches_brute_force(number, tmp_path):
    solver = random_step(number, tmp_path)
    lowered = solver.space.lowered({})
    everything = [evaluate(lowered, choices) for choices in every_choice(lowered.problem)]
    assert solver.lowest.peak <= min(solution.peak for solution in everything)
    for budget in {solution.peak for solution in everything}:
        found = solver.fastest(budget)
        best = min(s.outcome.seconds for s in everything if s.peak <= budget)
        assert found.peak <= budget
        assert found.outcome.seconds <= best * 1.005 + 1e-7


@pytest.mark.slow
def test_the_same_input_gives_the_same_plan():
    assert models.encoder().plan("70%") == models.encoder().plan("70%")


@pytest.mark.slow
def test_without_time_to_solve_it_still_fits_and_reports_its_gap():
    plan = models.encoder().plan("70%", time_limit=0)
    assert plan.predicted_peak_bytes <= plan.budget_bytes
    best = models.encoder().plan("70%").predicted_overhead
    assert 0 < (1 - plan.solver_gap) * plan.predicted_overhead <= best < plan.predicted_overhead


def plan_for_widths(widths, time_limit):
    with torch.device("meta"):
        blocks = (nn.Sequential(nn.Linear(256, n), nn.GELU(), nn.Linear(n, 256)) for n in widths)
        model, batch = nn.Sequential(*blocks), torch.empty(8192, 256)
    return optimize(model, batch, budget="50%", optimizer="none", time_limit=time_limit)


@pytest.mark.slow
def test_blocks_that_all_differ_a_little_are_solved_in_the_time_of_a_few(monkeypatch):
    widths = range(1024, 1344, 8)
    shared = plan_for_widths(widths, time_limit=2)
    monkeypatch.setattr(similar_spans, "_MOST_RATIO", 1)
    assert shared.solver_gap < 0.05 < plan_for_widths(widths, time_limit=2).solver_gap
    assert shared.predicted_overhead <= 1.01 * plan_for_widths(widths, 100).predicted_overhead


@pytest.mark.slow
def test_only_spans_of_one_outline_and_of_near_sizes_share_a_menu():
    def span(width, activation=nn.GELU):
        model = nn.Sequential(nn.Linear(256, width), activation(), nn.Linear(width, 256))
        space = analyze(model, torch.randn(4096, 256), optimizer="none").search.space
        segments = Segments(space.lowered({}))
        return segments.span(segments.place(0, segments.count))

    spans = [span(1024), span(1056), span(2048), span(1024, nn.Tanh), span(2080)]
    found = [list(map(id, spans)).index(id(each)) for each in similar_spans.exemplars(spans)]
    assert found == [0, 0, 2, 3, 2]


@pytest.mark.slow
def test_a_plan_records_far_fewer_ops_where_that_costs_little(monkeypatch):
    def plan():
        with torch.device("meta"):
            job = models.llama(layers=16, use_cache=False)
        ids = torch.zeros(64, 512, dtype=torch.long)
        job.batch = {"input_ids": ids, "labels": ids}
        found = job.plan("70%", time_limit=10)
        return sum(d.action != "keep" for d in found.decisions), found.predicted_overhead

    records, overhead = plan()
    monkeypatch.setattr("passes.solve.solver._MANY_RECORDS", 10**6)
    fastest = plan()
    assert records <= 2 / 3 * fastest[0] and overhead <= fastest[1] + 0.01


@pytest.mark.slow
def test_a_tight_plan_spends_a_little_time_on_fewer_records(monkeypatch):
    job = models.llama(layers=6, use_cache=False)
    search = analyze(job.model, job.batch, loss_fn=job.loss_fn, optimizer="none").search
    budgets = [int(share * search.baseline.peak) for share in (0.22, 0.25, 0.28, 0.31)]
    traded = [search.fastest(budget) for budget in budgets]
    monkeypatch.setattr("passes.solve.solver._HOST_BOUND", 1)
    pairs = list(zip(traded, map(search.fastest, budgets), strict=True))
    assert any(own.outcome.records < other.outcome.records for own, other in pairs)
    for own, other in pairs:
        assert own.seconds - other.seconds <= 0.015 * own.lowered.step_seconds
