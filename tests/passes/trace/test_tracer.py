from dataclasses import dataclass

import pytest
import torch
from torch import nn

from passes.ir.graph import NEVER, ops_of, readers_of, storages_in
from passes.step.workload import describe_step
from passes.trace import trace_step
from planner import PlannerError, optimize
from tests import models
from tests.meter import allocator_peak, assert_same, state_of, train


def test_the_graph_holds_forward_and_backward_with_lifetimes_and_saves():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
    step = trace_step(describe_step(model, torch.randn(4, 8), torch.sum))
    step.graph.lint()
    targets = [node.target for node in step.graph.nodes if node.op == "call_function"]
    assert targets.index(torch.ops.aten.tanh.default) < step.forward_end
    assert targets.index(torch.ops.aten.tanh_backward.default) > step.backward_start
    named = {storage.name: storage for storage in storages_in(step.graph)}
    linear, tanh, output = named["0:addmm"], named["1:tanh"], named["2:addmm"]
    assert (linear.nbytes, linear.born, linear.freed, linear.saves) == (4 * 16 * 4, 0, 2, [])
    assert sum(len(save.unpacked) for save in tanh.saves) == 2
    assert output.freed == NEVER


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    model[1].weight = model[0].weight
    plan = optimize(model, torch.randn(2, 64), "1GB")
    assert plan.peak_breakdown["parameters"] == 64 * 64 * 4


def test_planning_needs_little_of_the_memory_that_training_does():
    job = models.mlp(depth=12)
    assert allocator_peak(lambda: job.plan("60%")) < 0.05 * train(job).peak


def test_a_model_on_meta_gets_a_plan_that_applies_to_the_real_one():
    with torch.device("meta"):
        empty = models.llama()
    real = models.llama()
    empty.batch = real.batch
    plan = empty.plan("75%")
    assert all(parameter.is_meta for parameter in empty.model.parameters())
    plan.apply(real.model)
    assert train(real).peak == pytest.approx(plan.predicted_peak_bytes, rel=0.03)


@dataclass
class Pair:
    first: torch.Tensor
    rest: dict


class Structured(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.left, self.right, self.wrap = nn.Linear(4, 4), nn.Linear(4, 4), wrap

    def forward(self, a, b=None):
        return self.wrap(self.left(a).tanh(), self.right(a if b is None else b))


@pytest.mark.parametrize(
    "wrap", [torch.add, lambda a, b: [a, (b,)], lambda a, b: Pair(a, {"b": b})]
)
@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x, x), lambda x: {"a": x, "b": x}])
def test_takes_any_form_of_input_and_output(form, wrap):
    plan = optimize(Structured(wrap), form(torch.randn(3, 4)), "1GB", optimizer="sgd_momentum")
    assert plan.peak_breakdown["optimizer state"] == 2 * 20 * 4  # Both layers got a gradient.
    assert "returns no loss" in str(plan)


def test_takes_a_target_for_the_loss():
    labels, loss = torch.tensor([0, 1]), nn.CrossEntropyLoss()
    plan = optimize(nn.Linear(4, 3), torch.randn(2, 4), "1GB", loss_fn=loss, target=labels)
    assert plan.assumptions.inputs == ("input float32[2x4]", "target int64[2]")


class Restless(nn.Module):
    def __init__(self, real, fails):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.calls, self.history, self.table = 0, [], torch.zeros(4)
        self.generator, self.real, self.fails = torch.Generator(), real, fails

    def forward(self, x):
        x.add_(torch.rand(4, generator=self.generator) + torch.rand(4))
        self.calls += 1
        self.last = self.norm(self.linear(x))
        self.history.append(self.last)
        self.table += self.last.detach()[0]
        if self.real and self.last.sum().item() > 1e9:
            return None
        if self.fails:
            raise KeyError("on purpose")
        return self.last


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("real", [False, True])
def test_leaves_everything_as_it_was(real, fails):
    model, x, seen = Restless(real, fails), torch.randn(3, 4), []
    model.linear.weight.grad = torch.ones(4, 4)
    model.linear.register_forward_hook(lambda *call: seen.append(call))
    scale = torch.ones((), requires_grad=True)

    def snapshot():
        extras = [x.clone(), model.table.clone(), model.generator.get_state(), model.calls]
        tensors = [(id(t), t._version) for t in (x, *model.parameters(), *model.buffers())]
        return [state_of(model), extras, tensors, sorted(vars(model))]

    before = snapshot()
    if fails:
        with pytest.raises(PlannerError, match=r"KeyError.*on purpose"):
            optimize(model, x, "1GB")
    else:
        plan = optimize(model, x, "1GB", loss_fn=lambda out: out.sum() * scale)
        assert ("Traced on real tensors" in plan.notes[0]) if real else not plan.notes
    assert_same(snapshot(), before)
    assert (model.history, seen, scale.grad) == ([], [], None)


def test_edges_lead_from_the_last_write_to_each_read():
    class Overwriting(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            early = hidden * 2
            return early + hidden.relu_()

    trace = trace_step(describe_step(Overwriting(4, 4), torch.ones(3, 4)))
    addmm, mul, relu, add = ops_of(trace.graph)[: trace.forward_end]
    assert mul.node.args == relu.node.args == (addmm.node,)
    assert add.node.args == (mul.node, relu.node)
    assert add.reads == (*mul.makes, *addmm.makes)
    assert readers_of(addmm.makes[0])[:3] == [mul, relu, add]


class Aliasing(nn.Linear):
    """cuDNN's RNNs view their flat weights in this way."""

    def forward(self, x):
        h = super().forward(x).sin()
        return h.sin() * torch.empty(0).set_(torch.ones(8).untyped_storage(), 0, (8,))


def test_a_step_may_give_a_tensor_another_storage():
    model, x = Aliasing(8, 8), torch.randn(64, 8)
    expected = torch.autograd.grad(model(x).sum(), model.weight)[0]
    optimize(model, x, "100%", pin={"*": "checkpoint"}).apply(model)
    assert torch.equal(torch.autograd.grad(model(x).sum(), model.weight)[0], expected)
