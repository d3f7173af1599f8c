import functools
import warnings

import pytest
import torch

from tests import models


@functools.cache
def plan(budget, accumulating):
    return models.mlp(rows=256).plan(budget, grad_accumulation=accumulating)


def warnings_from(step, budget="80%", accumulating=False, steps=40):
    job, kept = models.mlp(rows=256), []
    plan(budget, accumulating).apply(job.model)
    optimizer = torch.optim.SGD(job.model.parameters(), lr=0.01)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(steps):
            step(job, kept)
            optimizer.step()
            optimizer.zero_grad()
    return [str(warning.message) for warning in caught]


def keeps_the_loss(job, kept):
    kept.append(job.forward().sum())
    kept[-1].backward()


def keeps_outputs(job, kept):
    kept.append(job.forward().cpu())


def retains_graphs(job, kept):
    kept.append(job.forward().sum())
    kept[-1].backward(retain_graph=True)


def keeps_numbers(job, kept):
    kept.append(job.forward().sum())
    kept[-1].backward()
    kept[-1] = kept[-1].detach()


def several_forwards(job, kept):
    sum(job.forward().sum() for _ in range(6)).backward()


def accumulates(job, kept):
    kept[:] = []
    for _ in range(40):
        keeps_the_loss(job, kept)


@pytest.mark.parametrize("budget", ["80%", "100%"])
@pytest.mark.parametrize("step", [keeps_the_loss, keeps_outputs, retains_graphs])
def test_graphs_that_pile_up_warn_once(step, budget):
    (message,) = warnings_from(step, budget)
    assert "detach()" in message


@pytest.mark.parametrize("step", [keeps_numbers, several_forwards])
def test_ordinary_loops_do_not_warn(step):
    assert warnings_from(step) == []


@pytest.mark.slow
def test_accumulation_warns_only_if_the_plan_assumed_none():
    assert warnings_from(accumulates, accumulating=True, steps=6) == []
    (message,) = warnings_from(accumulates, steps=6)
    assert "grad_accumulation=True" in message
