"""A planned model is still the user's model."""

import copy
import functools
import gc
import inspect
import io
import types
import weakref

import pytest
import torch
from torch import nn

from passes.actions.module_checkpoint import runtime
from planner import PlannerError
from tests import models
from tests.meter import assert_same, train


@functools.cache
def mlp_plan():
    return models.mlp().plan("60%")


def test_names_signature_and_parameters_stay():
    job = models.llama()

    def outside():
        model = job.model
        signature = inspect.signature(model.forward), model.forward.__name__
        return type(model), signature, list(model.state_dict()), list(map(id, model.parameters()))

    before, attributes = outside(), set(vars(job.model))
    plan = job.plan("75%")
    assert plan.apply(job.model) is job.model
    assert outside() == before
    plan.remove(job.model)
    assert set(vars(job.model)) == attributes


def test_remove_gives_the_unplanned_peak_back():
    job = models.mlp()
    mlp_plan().remove(mlp_plan().apply(mlp_plan().apply(job.model)))
    assert train(job).peak == train(models.mlp()).peak


def test_a_planned_model_can_be_planned_again():
    job = models.mlp()
    mlp_plan().apply(job.model)
    assert job.plan("60%") == mlp_plan()
    assert train(job).peak <= mlp_plan().budget_bytes


def test_a_forward_set_on_the_instance_is_used_and_put_back():
    job = models.mlp()
    own = job.model.forward = functools.partial(nn.Sequential.forward, job.model)
    mlp_plan().apply(job.model)
    assert train(job).peak <= mlp_plan().budget_bytes
    assert mlp_plan().remove(job.model).forward is own


def test_a_deep_copy_is_planned_and_independent():
    job = models.mlp()
    original = mlp_plan().apply(job.model)
    job.model = copy.deepcopy(original)
    run = train(job)
    assert run.peak <= mlp_plan().budget_bytes
    assert_same(run.results, train(models.mlp()).results)
    assert_same(original.state_dict(), models.mlp().model.state_dict())


def test_a_pickled_model_holds_nothing_of_ours():
    job, file = models.mlp(), io.BytesIO()
    torch.save(mlp_plan().apply(job.model), file)
    assert b"passes" not in file.getvalue() and b"planner" not in file.getvalue()
    job.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(train(job).results, train(models.mlp()).results)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_is_unchanged(context):
    plain, planned = models.mlp(), models.mlp()
    mlp_plan().apply(planned.model)
    with context():
        assert_same(planned.model.eval()(planned.batch), plain.model.eval()(plain.batch))


def test_deleting_the_model_frees_it_at_once():
    job = models.mlp()
    mlp_plan().apply(job.model)(job.batch).sum().backward()
    reference = weakref.ref(job.model)
    gc.disable()
    try:
        del job
        assert reference() is None
    finally:
        gc.enable()


def test_a_model_that_only_its_own_class_refers_to_is_freed():
    def trained():
        class Local(nn.Sequential):
            def itself(self):
                return job.model

        job = models.mlp(2)
        job.model = Local(*job.model)
        job.plan("80%").apply(job.model)(job.batch).sum().backward()
        return weakref.ref(job.model)

    reference = trained()
    gc.collect()
    assert reference() is None


def test_whole_modules_run_inside_stock_checkpoint(monkeypatch):
    calls = []

    def counting(function, *args, **options):
        def counted(*args):
            calls.append(function)
            return function(*args)

        return torch.utils.checkpoint.checkpoint(counted, *args, **options)

    job = models.mlp()
    plan = job.plan("60%", regions="modules")
    monkeypatch.setattr(runtime, "checkpoint", counting)
    loss = plan.apply(job.model)(job.batch).sum()
    modules = sum(decision.action == "checkpoint" for decision in plan.decisions)
    assert len(calls) == modules > 0
    loss.backward()
    assert len(calls) == 2 * modules


def test_another_model_is_refused_by_its_first_difference_and_left_alone():
    other = models.mlp().model
    other[2][0] = nn.Linear(24, 97)
    with pytest.raises(PlannerError, match=r"'2\.0' it expects Linear 96x24 96, .* Linear 97x24"):
        mlp_plan().apply(other)
    assert "forward" not in vars(other)


def test_a_library_that_wraps_the_forwards_function_keeps_the_plan():
    job = models.mlp()
    function = mlp_plan().apply(job.model).forward.__func__
    job.model.forward = types.MethodType(lambda self, x: function(self, x), job.model)
    assert train(job).peak <= mlp_plan().budget_bytes
    assert job.plan("60%") == mlp_plan()
    assert train(job).peak <= mlp_plan().budget_bytes
    mlp_plan().remove(job.model)
    assert train(job).peak == train(models.mlp()).peak
