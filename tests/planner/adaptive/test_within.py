"""`within`, against the same loop without it."""

import copy
import gc
import sys
import types
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW

from planner import BudgetError, Plan, PlannerError, within
from tests.meter import mean_square, seed, states_in
from tests.planner.adaptive.stories import holds, update


def net(depth=4, width=16):
    blocks = (
        nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, width))
        for _ in range(depth)
    )
    return nn.Sequential(*blocks)


def rows(count):
    return torch.randn(count, 16)


def test_several_models_forwards_optimizers_and_loose_parameters():
    def story(within):
        first, second, teacher, scale = net(2), net(2), net(1), nn.Parameter(torch.ones(16))
        optimizers = [AdamW(first.parameters()), SGD([*second.parameters(), scale], momentum=0.9)]

        @within(optimizer=optimizers)
        def loss_of(x, *, other):
            with torch.no_grad():
                target = teacher(x)
            loss = F.mse_loss(scale * second(first(x)), first(other) + target)
            return loss, {"size": loss.detach()}

        for _ in range(3):
            update(loss_of(rows(900), other=rows(900))[0], *optimizers)
        return loss_of, first, second, nn.ParameterList([scale])

    (plan,) = holds(story).plans
    assert {"first.0", "second.1", "teacher"} <= plan.layout.modules.keys()
    assert plan.assumptions.optimizer == "AdamW+SGD"


@pytest.mark.slow
def test_short_batches_run_unplanned_and_similar_ones_share_a_plan(tmp_path, quick_to_plan):
    used = []

    def story(within):
        model = net()
        optimizer = AdamW(model.parameters())
        loss_of = within(optimizer=optimizer)(lambda x: mean_square(model(x)))
        for count in (100, 2000, 1300, 1300, 1900, 90, 1400, 2048):
            update(loss_of(rows(count)), optimizer)
            used.append(getattr(loss_of, "plan", None))
        return loss_of, model

    loss_of = holds(story, 0.5)
    small, medium, large = loss_of.plans
    assert used[8:] == [small, large, large, medium, large, small, medium, large]
    assert 0 == small.predicted_overhead < medium.predicted_overhead < large.predicted_overhead
    medium.save(tmp_path / "plan.yaml")
    loss_of.report(tmp_path / "plan.html", medium)
    assert Plan.load(tmp_path / "plan.yaml") == medium
    assert "1539x16" in (tmp_path / "plan.html").read_text()


def test_a_short_run_does_not_stop_for_a_closer_plan():
    model = net()
    optimizer = AdamW(model.parameters())
    loss_of = within("50%", optimizer=optimizer)(lambda x: mean_square(model(x)))
    for count in (2048, 100, 1300, 90, 700):
        update(loss_of(rows(count)), optimizer)
    assert len(loss_of.plans) == 1


def test_a_closer_plan_starts_from_the_choices_of_the_first(quick_to_plan, monkeypatch):
    model = net()
    optimizer = AdamW(model.parameters())
    loss_of = within("50%", optimizer=optimizer)(lambda x: mean_square(model(x)))
    update(loss_of(rows(2048)), optimizer)
    monkeypatch.setattr("passes.solve.candidates.pareto_front", None)
    for _ in range(2):
        update(loss_of(rows(1400)), optimizer)
    closer, first = loss_of.plans
    assert 0 < closer.predicted_overhead < first.predicted_overhead


def test_the_output_of_a_larger_step_counts_in_the_next():
    def story(within):
        model = nn.Sequential(net(3), nn.Linear(16, 200))
        optimizer = AdamW(model.parameters())

        @within(optimizer=optimizer)
        def step(x):
            scores = model(x)
            return {"loss": scores.mean(), "scores": scores}

        for count in (1280, 2048, 1280, 2048):
            output = step(rows(count))
            update(output["loss"], optimizer)
        return step, model

    holds(story, 0.7)


def test_accumulation_is_noticed():
    def story(within):
        model = net(4, 256)
        optimizer = AdamW(model.parameters())
        loss_of = within(optimizer=optimizer)(lambda x: mean_square(model(x)))
        for _ in range(2):
            loss_of(torch.randn(1000, 256)).backward()
            update(loss_of(torch.randn(1000, 256)), optimizer)
        return loss_of, model

    assert holds(story, 0.75).plan.assumptions.grad_accumulation


@pytest.mark.slow
def test_a_counter_among_the_arguments_causes_no_plans():
    def story(within):
        class Learner:
            model, losses = net(1), []
            optimizer = AdamW(model.parameters())

            @within(optimizer=optimizer)
            def loss(self, x, step, repeats):
                for _ in range(repeats):
                    x = self.model(x)
                self.losses.append(x.mean().detach())
                return mean_square(x)

        learner = Learner()
        for step in range(20):
            update(learner.loss(rows(1000), step, 6), learner.optimizer)
        assert len(learner.losses) == 20
        return learner.loss, learner.model

    assert len(holds(story).plans) == 1


def test_models_that_only_running_shows(monkeypatch):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.norm = net(), nn.BatchNorm1d(16)

        def score(self, x):
            return self.norm(self.trunk(x))

    def story(within):
        monkeypatch.setitem(sys.modules, "zoo", zoo := types.ModuleType("zoo"))
        zoo.policy = Policy()
        optimizer = AdamW(zoo.policy.parameters())
        loss_of = within()(lambda x: nn.Linear(16, 1)(zoo.policy.score(x)).square().mean())
        for _ in range(2):
            update(loss_of(rows(1500)), optimizer)
        return loss_of, zoo.policy

    assert "policy.trunk.3" in holds(story).plan.layout.modules


def test_another_model_or_mode_gets_another_plan_and_the_old_model_is_let_go():
    model = net(1)
    loss_of = within("1GB")(lambda x: mean_square(model(x)))
    loss_of(rows(8))
    old, model = weakref.ref(model), net(2)
    loss_of(rows(8))
    model.eval()
    loss_of(rows(8))
    gc.collect()
    assert old() is None and len(loss_of.plans) == 3


def test_a_length_past_the_models_own_is_not_planned_for():
    def story(within):
        model, positions = net(), torch.randn(1100, 16)
        optimizer = AdamW(model.parameters())
        loss_of = within(optimizer=optimizer)(lambda x: mean_square(model(x + positions[: len(x)])))
        for count in (10, 1100, 1090):
            update(loss_of(rows(count)), optimizer)
        return loss_of, model

    assert holds(story).plan.assumptions.inputs == ("input float32[1100x16]",)


@pytest.mark.slow
def test_the_first_call_is_refused_and_a_later_one_warns():
    model = net()
    twin, batches = copy.deepcopy(model), [rows(count) for count in (100, 4000, 5000)]
    with pytest.raises(BudgetError) as refusal:
        within("1MB")(lambda x: mean_square(model(x)))(batches[1])
    loss_of = within("1MB")(lambda x: mean_square(model(x)))
    seed(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        losses = [loss_of(batch).item() for batch in batches]
    seed(0)
    assert losses == [mean_square(twin(batch)).item() for batch in batches]
    (warning,) = caught
    assert "No plan fits this batch (input float32[4000x16])" in str(warning.message)
    assert loss_of.plan.predicted_peak_bytes == refusal.value.min_budget_bytes


@pytest.mark.slow
def test_two_functions_take_turns_with_offloaded_states(tmp_path):
    def story(within):
        maker, critic = net(4, 256), net(4, 256)
        optimizers = [AdamW(maker.parameters()), AdamW(critic.parameters())]
        judge = within(optimizer=optimizers)(lambda x: critic(maker(x).detach()).mean())
        fool = within(optimizer=optimizers)(lambda x: -critic(maker(x)).mean())
        for count in (20, 100, 20):
            update(judge(torch.randn(count, 256)), optimizers[1])
            update(fool(torch.randn(count, 256)), *optimizers)
            with torch.no_grad():
                fool(torch.randn(3, 256))
        return fool, maker, critic

    plan = holds(story, 0.5, offload_states=True, offload_dir=tmp_path).plan
    assert any(state.action == "offload" for state in states_in(plan))


def test_mistakes_show_where_they_are_made():
    with pytest.raises(PlannerError, match="needs a budget"):
        within(mean_square)
    with pytest.raises(PlannerError, match="no option pins"):
        within("1GB", pins={})
    model = net(1)
    with pytest.raises(PlannerError, match="the loss is returned"):
        within("1GB")(lambda x: model(x).mean().detach())(rows(2))
    with pytest.raises(TypeError, match="missing a required argument"):
        within("1GB")(lambda x: model(x).mean())()


def on_a_rank(rank):
    def story(within):
        model = DistributedDataParallel(net())
        optimizer = AdamW(model.parameters())

        @within(optimizer=optimizer)
        def loss_of(x):
            loss, sizes = mean_square(model(x)), [torch.zeros(1), torch.zeros(1)]
            torch.distributed.all_gather(sizes, torch.tensor([float(len(x))]))
            return loss * len(x) / all_reduce(sum(sizes), "sum", torch.distributed.group.WORLD)

        for count in [(2000, 50, 1500, 2000), (60, 2000, 2000, 1100)][rank]:
            update(loss_of(rows(count)), optimizer)
        return loss_of, model

    return [plan.assumptions.inputs for plan in holds(story, 0.5).plans]


@pytest.mark.slow
def test_ranks_with_batches_of_other_lengths_plan_apart(on_two_ranks):
    first, second = on_two_ranks(on_a_rank)
    assert first != second


@pytest.mark.slow
def test_a_short_batch_runs_its_own_plan_though_fixed_costs_are_a_larger_share_of_it(
    tmp_path, quick_to_plan
):
    model = nn.Sequential(nn.Linear(16, 256), *(nn.Linear(256, 256) for _ in range(8)))
    optimizer = AdamW(model.parameters())
    options = {"offload_states": True, "offload_dir": tmp_path}
    loss_of = within("min", optimizer=optimizer, **options)(lambda x: mean_square(model(x)))
    for count in (1024, 16, 16):
        update(loss_of(rows(count)), optimizer)
    short, long = loss_of.plans
    assert short.predicted_overhead > long.predicted_overhead
    assert loss_of.plan is short
