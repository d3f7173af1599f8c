"""Ordinary Python and torch go on working around a plan."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers

from passes.torch_compat.tensors import CAN_SWAP_MEMORY
from planner import PlannerError, measure, optimize, within
from tests import models
from tests.meter import Job, assert_same, mean_square
from tests.rig import data, network, plan_for, planned, run

needs_states = pytest.mark.skipif(not CAN_SWAP_MEMORY, reason="this torch cannot move a storage")


@needs_states
def test_remove_leaves_torch_as_it_was(tmp_path):
    def state():
        keys = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastIPU")
        ops = [name for name in torch._C._dispatch_get_all_op_names() if "planner_cuda" in name]
        hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
        patched = torch.autograd._engine_run_backward, torch.autograd.Function.__mro__[1].apply
        return (
            keys,
            ops,
            list(map(len, hooks)),
            patched[0],
            patched[1].__qualname__,
            set(vars(torch.Tensor)),
        )

    gc.unfreeze()
    gc.collect()  # Plans of earlier tests hold the same patches.
    before, model = state(), network()
    plan_for(network(), hardware="h100")
    plan = optimize(model, data(), "min", offload_states=True, offload_dir=tmp_path)
    run(plan.apply(model))
    assert state() != before
    plan.remove(model)
    assert state() == before


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(6)))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"planner" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_wrapped_forward_runs_its_own_weights(duplicate):
    model = stack()
    optimizer = torch.optim.SGD(model.parameters())
    model.forward = within("80%", loss_fn=mean_square, optimizer=optimizer)(model.forward)
    twin = duplicate(model)
    expected = run(model)
    assert_same(run(twin), expected)
    assert duplicate is not copy.deepcopy or twin.forward.plan == model.forward.plan


@within("1GB")
def loss_of(model, x, scale=2):
    """Its own words."""
    return model(x).sum() * scale


def test_a_wrapped_function_looks_like_its_own():
    assert pickle.loads(pickle.dumps(loss_of)) is copy.deepcopy(loss_of) is loss_of
    assert (loss_of.__doc__, str(inspect.signature(loss_of))) == (
        "Its own words.",
        "(model, x, scale=2)",
    )


class Skip(Exception):
    def __init__(self, rows, why):
        super().__init__(why)
        self.rows = rows


def skipping(layer, h):
    h = h * torch.rand(())
    if len(h) < 2:
        raise Skip(len(h), "too few")
    return h


def test_the_users_exception_comes_from_a_real_call():
    def train(wrap):
        def step(model, number):
            try:
                function(data(number, [1, 384, 1][number])).backward()
            except Skip as error:
                return type(error), error.rows

        model = network(skipping)
        function = wrap(lambda x: mean_square(model(x)))
        return run(model, step)

    assert_same(train(within("80%")), train(lambda function: function))


def test_optimize_raises_an_error_that_is_the_users_too():
    with pytest.raises(Skip, match="fails on sample_input: Skip: too few") as caught:
        optimize(network(skipping), data(rows=1), "80%")
    assert isinstance(caught.value, PlannerError) and caught.value.rows == 1


@pytest.mark.parametrize(
    "lazy", [lambda: nn.LazyLinear(4), lambda: nn.LazyBatchNorm1d(affine=False)]
)
def test_a_lazy_module_is_refused_by_name(lazy):
    model = nn.Sequential(network(), lazy())
    function = within("1GB")(lambda x: model(x).sum())
    for attempt in (function, lambda x: optimize(model, x, "1GB")):
        with pytest.raises(PlannerError, match=r"1 is a Lazy\w+ whose lazy parameters"):
            attempt(data())
    model(data())
    function(data()).backward()


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_anomaly_mode():
    def build():
        return network(
            lambda layer, h: h / h.norm(dim=1, keepdim=True).clamp(min=h.sum().item() * 0)
        )

    with torch.autograd.detect_anomaly():
        assert_same(run(planned(build())), run(build()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace():
    traced = torch.jit.trace(planned(stack()), data())
    assert_same(traced(data(1)), stack()(data(1)))


@needs_states
def test_weights_in_shared_memory_stay_shared(tmp_path):
    options = {"offload_states": True, "offload_dir": tmp_path, "pin": {"*:weights": "offload"}}
    plan, model = optimize(network(), data(), "min", **options), network().share_memory()
    for attempt in (plan.apply, lambda model: optimize(model, data(), "min", **options)):
        with pytest.raises(PlannerError, match="is in shared memory"):
            attempt(model)
    assert_same(run(planned(model)), run(network()))
    assert all(parameter.is_shared() for parameter in model.parameters())


@pytest.mark.parametrize("use", [Job.plan, lambda job, _: measure(job.model, job.batch)])
@pytest.mark.parametrize("build", [models.mlp, models.routed])
def test_a_model_is_freed_without_the_collector(build, use):
    use(build(), "90%")  # The first time, torch's own imports leave cycles.
    gc.disable()
    try:
        use(job := build(), "90%")
        storages = [weakref.ref(t.untyped_storage()) for t in (job.batch, *job.model.parameters())]
        del job
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()
