"""Steps that people really write. Each plans, is exact, and fits."""

import itertools
import warnings
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from planner import PlannerError, PlanWarning, optimize
from tests.meter import Job, allocator_peak, assert_same, mean_square, seed, train


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        parts = (nn.Sequential(nn.Linear(16, 96), nn.GELU(), nn.Linear(96, 16)) for _ in range(3))
        self.body, self.blocks = body, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def chained(between):
    def body(net, x):
        for block in net.blocks:
            x = x + between(block(x).tanh())
        return x

    return lambda: Job(Net(body), torch.randn(512, 16))


def reentrant():
    def body(net, x):
        x = net.blocks[0](x)
        for block in net.blocks[1:]:
            x = checkpoint(block, x, use_reentrant=True)
        return x

    return Job(Net(body), torch.randn(512, 16))


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, block):
        ctx.block = block
        ctx.save_for_backward(x)
        return y + block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            ctx.block(x).backward(gradient)
        return x.grad, gradient, None


def reversible():
    def body(net, x):
        y = net.blocks[0](x)
        return Reversible.apply(Reversible.apply(y, x, net.blocks[1]), y, net.blocks[2])

    return Job(Net(body), torch.randn(512, 16))


def sparse_matmul():
    def body(net, x, edges, weights):
        adjacency = torch.sparse_coo_tensor(edges, weights, (len(x),) * 2, check_invariants=False)
        for block in net.blocks:
            x = torch.sparse.mm(adjacency, block(x))
        return x

    return Job(
        Net(body), (torch.randn(300, 16), torch.randint(300, (2, 40_000)), torch.rand(40_000) / 99)
    )


class Scan(torch.Tensor):
    pass


def subclass():
    job = chained(torch.sin)()
    return Job(job.model, job.batch.as_subclass(Scan))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return F.linear(x, self.weight, self.bias) / self.calls


def scripted():
    with warnings.catch_warnings(action="ignore"):
        middle = torch.jit.script(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), Counting()))
    for _ in range(3):  # Its executor changes kernels as it warms up, once for all instances.
        middle(torch.zeros(512, 16, requires_grad=True))
    return Job(nn.Sequential(chained(torch.sin)().model, middle), torch.randn(512, 16))


def nested(layout, h):
    with warnings.catch_warnings(action="ignore"):
        ragged = torch.nested.as_nested_tensor([h[:100], h[100:]], layout=layout)
    return torch.cat(F.gelu(ragged).unbind())


def forward_mode(h):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(h, torch.ones_like(h))
        return sum(forward_ad.unpack_dual(dual.sin().exp()))


@torch.library.custom_op("tests::halve_", mutates_args=["x"])
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


def custom_write(h):
    first = h.detach().cos()
    second = first.sin()
    halve_(first)
    return h * first * second


def switched_backend():
    def body(net, x):
        with torch.backends.mkldnn.flags(enabled=False):
            x = net.conv(x).tanh()
        return net.conv(net.conv(x).sin().cos())

    (net := Net(body)).conv = nn.Conv2d(8, 8, 3, padding=1)
    return Job(net, torch.randn(4, 8, 32, 32))


def padded_ctc():
    def body(net, x, *labels):
        return F.ctc_loss(net.blocks[0](x).log_softmax(-1), *labels)

    lengths = torch.randint(30, 61, (4,)), torch.randint(5, 21, (4,))
    return Job(Net(body), (torch.randn(60, 4, 16), torch.randint(1, 16, (4, 20)), *lengths))


def loss_with_a_derivative():
    points = torch.rand(512, 16, requires_grad=True)

    def residual(output):
        return mean_square(torch.autograd.grad(output.sum(), points, create_graph=True)[0] - 1)

    return Job(Net(lambda net, x: net.blocks[0](x)), points, residual)


def complex_lstsq(h):
    a = torch.complex(h[:, :4], h[:, 4:8])
    solution = torch.linalg.lstsq(a, torch.complex(h[:, 8:12], h[:, 12:]), driver="gelsd").solution
    return h * solution.abs().mean()


STEPS = {
    "reentrant": reentrant,
    "reversible": reversible,
    "sparse matmul": sparse_matmul,
    "subclass": subclass,
    "cond": chained(lambda h: torch.cond(h.sum() > 0, lambda t: t.sin() * 2, torch.cos, (h,))),
    "scripted": scripted,
    "nested": chained(partial(nested, torch.strided)),
    "jagged": chained(partial(nested, torch.jagged)),
    "forward mode": chained(forward_mode),
    "jvp": chained(lambda h: sum(torch.func.jvp(torch.sin, (h,), (h.cos(),)))),
    "custom write": chained(custom_write),
    "switched backend": switched_backend,
    "padded ctc": padded_ctc,
    "loss with a derivative": loss_with_a_derivative,
    "complex lstsq": chained(complex_lstsq),
}


def built(name):
    seed(0)
    return STEPS[name]()


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_it_plans_is_exact_and_fits(name):
    plain, job = train(built(name)), built(name)
    plan = job.plan("min")
    plan.apply(job.model)
    run = train(job)
    assert_same(run.results, plain.results)
    assert run.peak <= plan.budget_bytes <= 1.25 * run.peak
    assert name != "subclass" or run.peak < 0.7 * plain.peak


@dataclass(slots=True)
class Graph:
    nodes: torch.Tensor
    unread: object


class Holder:
    def __init__(self, tensor):
        self.fields = {"tensor": tensor}


def test_every_field_of_a_batch_object_counts():
    def peak(unread):
        graph = Graph(torch.ones(64, 16), Holder(torch.ones(unread, dtype=torch.uint8)))
        model = Net(lambda net, graph: net.blocks[0](graph.nodes))
        return optimize(model, graph, "100%", loss_fn=mean_square).predicted_peak_bytes

    assert peak(10**6) - peak(0) == 10**6


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="this torch fills the pivots")
def test_a_driver_of_lstsq_that_never_repeats_is_named():
    job = chained(lambda h: h @ torch.linalg.lstsq(h, h.sin()).solution)()
    with pytest.warns(PlanWarning, match="driver='gelsd'"):
        job.plan("100%")


def test_a_sparse_optimizer_is_counted():
    job = Job(nn.Embedding(3000, 32, sparse=True), torch.randperm(3000)[:1000])
    make = lambda parameters: torch.optim.SparseAdam(list(parameters))  # noqa: E731
    plan = job.plan("100%", optimizer=make(job.model.parameters()))
    assert 0.8 * plan.budget_bytes < train(job, make).peak <= plan.budget_bytes


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_the_history_of_lbfgs_is_counted(search):
    seed(0)
    job = Job(nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)), torch.randn(32, 64))
    job.loss_fn = lambda output: mean_square(output - job.batch.flip(0))
    optimizer = torch.optim.LBFGS(
        job.model.parameters(), 0.1, history_size=15, line_search_fn=search
    )
    plan = job.plan("100%", optimizer=optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := job.loss_fn(job.forward())).backward()
        return loss

    peak = job.resident_bytes() + allocator_peak(
        lambda: [optimizer.step(closure) for _ in range(2)]
    )
    assert 0.75 * plan.budget_bytes < peak <= plan.budget_bytes


CALLS = 0


def count_a_call():
    global CALLS
    CALLS += 1


@dataclass(slots=True)
class Running:
    steps: int = 0


def test_planning_leaves_no_trace_in_slots_closures_globals_classes_or_iterators():
    total = 0

    class Stateful(nn.Linear):
        made = 0

        def forward(self, x):
            nonlocal total
            count_a_call()
            total, Stateful.made, self.running.steps = 1, 1, 1
            return super().forward(x) * sum(map(next, self.schedules))

    model = Stateful(4, 4)
    model.running = Running()
    schedules = [itertools.count(1), iter([1, 2])]
    model.schedules = [*schedules, itertools.cycle([1, 2]), (n for n in (1, 2))]
    optimize(model, torch.ones(2, 4), "100%")
    assert (CALLS, total, Stateful.made, model.running.steps) == (0, 0, 0, 0)
    assert [[next(each), next(each)] for each in model.schedules] == [[1, 2]] * 4
    assert model.schedules[:2] == schedules


def test_an_iterator_that_draws_is_refused():
    model = Net(lambda net, x: net.blocks[0](x) * next(net.noise))
    model.noise = (torch.rand(()) for _ in range(9))
    with pytest.raises(PlannerError, match="iterator that draws"):
        optimize(model, torch.ones(2, 16), "100%")
