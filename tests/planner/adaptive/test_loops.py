"""Loops that do what no trace of one call shows. At most a step that has changed goes over."""

import os
import random
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn import functional as F
from torch.optim import SGD, AdamW, RMSprop

from passes.introspect.modules import on_module_calls
from passes.runtime.monitor.step import Step
from planner import PlanWarning, within
from tests.meter import assert_same, mean_square, peaks_of_steps, seed, state_of
from tests.planner.adaptive.stories import unplanned, update
from tests.planner.adaptive.test_within import net, rows

LOOPS = {}


def loop(share, over=(), steps=4):
    """`share` is of the unplanned peak, and `over` are the steps that may pass it."""
    return lambda story: LOOPS.setdefault(story.__name__, (story, share, over, steps))


def run(story, decorator, steps):
    """A story returns its model, and a function that runs a step by its number."""
    results = []

    def each_step():
        seed(0)
        model, step = story(decorator)
        for number in range(steps):
            yield step(number)
        results.append(model)

    return peaks_of_steps(each_step()), state_of(results[0])


def plain_loss(within, model, optimizer):
    return within(optimizer=optimizer)(lambda x: mean_square(model(x)))


@loop(0.5, over=[2])
def size_from_an_attribute(within):
    model = net()
    optimizer = AdamW(model.parameters())
    loss_of = within(optimizer=optimizer)(lambda x: mean_square(model(x.repeat(model.views, 1))))

    def step(number):
        model.views = 1 if number < 2 else 4
        update(loss_of(rows(250)), optimizer)

    return model, step


@loop(0.5, over=[3], steps=7)
def a_longer_rollout_counts_for_the_plans_of_all_shapes(within):
    model = net(2)
    optimizer = AdamW(model.parameters())

    @within(optimizer=optimizer)
    def loss_of(x, length):
        for _ in range(length):
            x = model(x)
        return mean_square(x)

    sizes = 1000, 100, 1000, 100, 1000, 100, 1000
    return model, lambda n: update(loss_of(rows(sizes[n]), 1 if n < 3 else 3), optimizer)


@loop(0.75, over=[1, 3], steps=9)
def a_heavy_step_that_no_trace_meets(within):
    model, heavy = net(), SimpleNamespace(now=False)
    optimizer = AdamW(model.parameters())
    loss_of = within(optimizer=optimizer)(lambda x: mean_square(model(x[: 700 + 300 * heavy.now])))

    def step(number):
        heavy.now = number % 2
        update(loss_of(rows(1000)), optimizer)

    return model, step


@loop(0.8, steps=7)
def layers_take_turns(within):
    model = net(4, 256)
    optimizer = AdamW(model.parameters())
    loss_of = plain_loss(within, model, optimizer)

    def step(number):
        model.requires_grad_(False)
        model[0].requires_grad_(True), model[1 + number % 3].requires_grad_(True)
        update(loss_of(torch.randn(500, 256)), optimizer)

    return model, step


@loop(0.7, over=[0])
def two_losses_on_a_retained_graph(within):
    model = net()
    optimizer = AdamW(model.parameters())
    losses_of = within(optimizer=optimizer)(lambda x: ((y := model(x)).mean(), mean_square(y)))

    def step(number):
        first, second = losses_of(rows(1000))
        first.backward(retain_graph=True)
        update(second, optimizer)

    return model, step


@loop(0.6, over=[0, 1])
def a_retained_graph_that_lives_through_the_next_call(within):
    model, kept = nn.Sequential(net(), nn.Linear(16, 300)), []
    optimizer, labels = AdamW(model.parameters()), torch.randint(300, (800,))
    loss_of = within(optimizer=optimizer)(lambda x: F.cross_entropy(model(x), labels))

    def step(number):
        kept[:] = [loss_of(rows(800))]
        kept[0].backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


@loop(0.35, over=[0])
def several_calls_of_other_sizes_before_one_backward(within):
    model = net()
    optimizer = AdamW(model.parameters())
    loss_of = plain_loss(within, model, optimizer)
    return model, lambda n: update(sum(loss_of(rows(k)) for k in (300, 1000, 700)), optimizer)


def stepping_in_hooks(parameters):
    optimizers = {parameter: RMSprop([parameter]) for parameter in parameters}

    def hook(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(hook)


@loop(0.8)
def optimizers_that_nobody_names_step_in_backward(within):
    """All gradients at once would not fit."""
    model = nn.Sequential(net(6), *(nn.Linear(n, 128) for n in (16, *[128] * 12)))
    stepping_in_hooks(model.parameters())
    loss_of = within()(lambda x: mean_square(model(x)))
    return model, lambda number: loss_of(rows(400)).backward()


@loop(0.8)
def torchs_own_optimizer_in_backward(within):
    model = nn.Sequential(net(6), *(nn.Linear(n, 128) for n in (16, *[128] * 12)))
    _apply_optimizer_in_backward(RMSprop, model.parameters(), {})
    loss_of = within()(lambda x: mean_square(model(x)))
    return model, lambda number: loss_of(rows(400)).backward()


@loop(0.75, over=[0, 1])
def a_heavier_optimizer_than_was_named(within):
    model = net(4, 256)
    optimizer = AdamW(model.parameters(), amsgrad=True)
    loss_of = plain_loss(within, model, "sgd")
    return model, lambda number: update(loss_of(torch.randn(700, 256)), optimizer)


@loop(0.6)
def gradient_caching(within):
    model = net()
    optimizer = AdamW(model.parameters())

    @within(optimizer=optimizer)
    def loss_of(x):
        def second_pass(gradient):
            for part, own in zip(x.chunk(3), gradient.chunk(3), strict=True):
                with torch.enable_grad():
                    (model(part) * own).sum().backward()

        with torch.no_grad():
            codes = torch.cat([model(part) for part in x.chunk(3)])
        codes.requires_grad_()
        mean_square(codes).backward()
        loss = codes.detach().square().mean().requires_grad_()
        loss.register_hook(lambda _: second_pass(codes.grad))
        return loss

    return model, lambda number: update(loss_of(rows(3000)), optimizer)


@loop(0.6)
def micro_batches_and_the_update_inside_the_function(within):
    model = nn.Sequential(net(), nn.Linear(16, 400))
    optimizer, labels = AdamW(model.parameters()), torch.randint(400, (700,))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    @within(optimizer=optimizer)
    def train_step(x):
        total = 0
        for part in x.chunk(3):
            loss = F.cross_entropy(model(part), labels)
            loss.backward()
            total += loss
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return total

    return model, lambda number: train_step(rows(2100)).item()


@loop(0.5)
def an_attack_before_the_real_forward(within):
    model = net()
    optimizer = AdamW(model.parameters())

    @within(optimizer=optimizer)
    def loss_of(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(mean_square(model(x)), x)
        return mean_square(model(x.detach() + 0.1 * slope.sign()))

    return model, lambda number: update(loss_of(rows(1000)), optimizer)


class Relaxing(nn.Module):
    def forward(self, x):
        own = x.detach().requires_grad_()
        return x - 0.1 * grad(own.tanh().sum(), own)[0]


@loop(0.5)
def a_derivative_inside_each_block(within):
    model = nn.Sequential(*(nn.Sequential(net(1), Relaxing()) for _ in range(6)))
    optimizer = AdamW(model.parameters())
    loss_of = plain_loss(within, model, optimizer)
    return model, lambda number: update(loss_of(rows(1000)), optimizer)


@loop(0.5)
def a_derivative_by_a_name_that_was_imported_before(within):
    model = net()
    optimizer = AdamW(model.parameters())

    @within(optimizer=optimizer)
    def train_step(x):
        weights = list(model.parameters())
        for weight, gradient in zip(weights, grad(mean_square(model(x)), weights), strict=True):
            weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    def step(number):
        train_step(rows(1000))
        assert not torch._C._len_torch_function_stack()

    return model, step


@loop(0.7)
def a_graph_that_outlives_another_backward(within):
    both = maker, critic = nn.ModuleList([net(), net()])
    optimizers = [SGD(each.parameters(), lr=0.1) for each in both]

    @within(optimizer=optimizers)
    def train_step(x):
        fake = maker(x)
        update(critic(fake.detach()).mean() - critic(x).mean(), optimizers[1])
        update(-critic(fake).mean(), optimizers[0])
        critic.zero_grad()

    return both, lambda number: train_step(rows(800))


@pytest.mark.slow
def test_weights_that_are_upcast_are_planned_alike_a_second_time():
    """The first trace in a process takes another executor."""
    for _ in range(2):
        test_only_a_step_that_has_changed_is_over("weights_that_are_upcast_for_each_call")


class Narrow(nn.Linear):
    def forward(self, x):
        self.float()
        output = super().forward(x)
        self.to(torch.float8_e4m3fn)
        return output


@loop(0.65)
def weights_that_are_upcast_for_each_call(within):
    frozen = (Narrow(256, 256).requires_grad_(False).to(torch.float8_e4m3fn) for _ in range(8))
    model = nn.Sequential(nn.Linear(16, 256), *frozen)
    optimizer = AdamW(model[0].parameters())
    loss_of = plain_loss(within, model, optimizer)
    return model, lambda number: update(loss_of(rows(32)), optimizer)


class WithModes(AdamW):
    """As schedule-free optimizers are."""

    def train(self, mode=True):
        for group in self.param_groups:
            group["is_training"] = mode

    def step(self):
        assert all(group.get("is_training") for group in self.param_groups)
        super().step()


@loop(0.6)
def an_optimizer_with_modes(within):
    model = net()
    optimizer = WithModes(model.parameters())
    loss_of = plain_loss(within, model, optimizer)

    def step(number):
        loss = loss_of(rows(1000))
        optimizer.train()
        update(loss, optimizer)
        optimizer.train(False)

    return model, step


@loop(0.6)
def planning_a_step_that_reads_its_loss(within):
    model = nn.Sequential(net(2), nn.Linear(16, 2000)).bfloat16()
    optimizer, labels = AdamW(model.parameters()), torch.randint(2000, (500,))

    @within(optimizer=optimizer)
    def loss_of(x):
        logits = model(x.bfloat16())
        loss = F.cross_entropy(logits.float(), labels[: len(x)])
        return loss if 7 < loss.item() < 9 else loss + logits.float().exp().mean()

    def step(number):
        loss_of(rows(500 - 100 * number)).backward()
        update(loss_of(rows(500)), optimizer)

    return model, step


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_only_a_step_that_has_changed_is_over(name):
    story, share, over, steps = LOOPS[name]
    plain, expected = run(story, unplanned, steps)
    budget = int(share * max(plain))
    with warnings.catch_warnings(action="ignore" if over else "error", category=PlanWarning):
        peaks, results = run(story, partial(within, budget), steps)
    assert_same(results, expected)
    assert {n for n, peak in enumerate(peaks) if peak > budget} <= set(over), (peaks, budget)


def random_loop(number, changes, within):
    draw, model = random.Random(number), net(5, 32)
    optimizer = AdamW(model.parameters())
    now = SimpleNamespace(rows=800, views=1, depth=5, micro_batches=1)

    @within(optimizer=optimizer, time_limit=0)
    def loss_of(x):
        x = x.repeat(now.views, 1)
        for block in model[: now.depth]:
            x = block(x)
        return mean_square(x)

    def freeze():
        model.requires_grad_(True)
        model[draw.randrange(1, 5)].requires_grad_(False)

    ways = (
        lambda: setattr(now, "rows", draw.choice([200, 500, 800])),
        lambda: setattr(now, "views", draw.randint(1, 2)),
        lambda: setattr(now, "depth", draw.randint(2, 5)),
        lambda: setattr(now, "micro_batches", draw.randint(1, 2)),
        lambda: model.register_buffer("queue", torch.zeros(draw.randint(1, 150_000))),
        freeze,
    )

    def step(step_number):
        if draw.random() < 0.2:
            draw.choice(ways)()
            changes.add(step_number)
        for _ in range(now.micro_batches):
            loss_of(torch.randn(now.rows, 32)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


@pytest.mark.slow
@pytest.mark.parametrize("number", range(int(os.environ.get("PROPERTY_CASES", "1"))))
def test_a_loop_that_changes_at_random_is_over_only_where_it_changed(number):
    changes, budget = set(), 3_600_000
    plain, expected = run(partial(random_loop, number, changes), unplanned, 200)
    peaks, results = run(partial(random_loop, number, changes), partial(within, budget), 200)
    assert_same(results, expected)
    over = {step for step, peak in enumerate(peaks) if peak > budget}
    assert over <= changes, [(step, peaks[step]) for step in sorted(over - changes)]
    assert sum(peak > budget for peak in plain) > 40


def test_a_plan_for_a_step_that_has_long_been_smaller_is_made_anew():
    model, size = net(2), SimpleNamespace(rows=1000)
    loss_of = within("60%", optimizer="none")(lambda x: mean_square(model(x[: size.rows])))
    overheads = []
    for _ in range(135):
        loss_of(rows(1000)).backward()
        model.zero_grad()
        size.rows = 50
        overheads.append(loss_of.plan.predicted_overhead)
    assert overheads[100] > 0 == overheads[-1]


def test_a_loop_that_no_plan_can_hold_warns():
    model = net(2)
    loss_of = within(1_500_000, optimizer="none")(lambda x: mean_square(model(x)))
    with pytest.warns(PlanWarning, match="least peak"):
        for _ in range(6):
            x = rows(1000).requires_grad_()
            (slope,) = torch.autograd.grad(loss_of(x), x, create_graph=True)
            mean_square(slope).backward()
            model.zero_grad()


@pytest.mark.parametrize("share", [0.9, 2])
def test_a_forward_that_falls_back_is_exact_and_holds_less(share, monkeypatch):
    """Only CUDA's allocator can set that off, and the stand-in for it computes no values."""

    def guarding(step, paths, fall_back):
        def check(module, args):
            if paths.get(id(module)) == "model.1":
                fall_back()

        return on_module_calls(check, lambda *_: None)

    def story(within):
        model = net(8)
        optimizer = AdamW(model.parameters())
        loss_of = plain_loss(within, model, optimizer)
        return model, lambda number: update(loss_of(rows(1000)), optimizer)

    plain, expected = run(story, unplanned, 2)
    monkeypatch.setattr(Step, "guarding", guarding)
    peaks, results = run(story, partial(within, int(share * max(plain))), 2)
    assert_same(results, expected)
    assert max(peaks) < 0.7 * max(plain)
