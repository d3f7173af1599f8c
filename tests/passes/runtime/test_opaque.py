"""What a tape cannot see or must not repeat."""

import collections
import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from planner import PlannerError
from tests.rig import LAYERS, ROWS, WIDE, assert_exact, network, one_step, planned


def through_numpy(tensor):
    array = tensor.detach().numpy()
    np.minimum(array, 0.5, out=array)


def through_a_pointer(tensor):
    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes // 2)


@pytest.fixture(scope="session")
def through_cpp(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    root, library = Path(torch.__file__).parent, tmp_path_factory.mktemp("cpp") / "clamp.so"
    headers = [root / "include", root / "include/torch/csrc/api/include"]
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", Path(__file__).with_name("clamp.cpp")]
    command += [f"-I{path}" for path in (*headers, sysconfig.get_path("include"))]
    command += [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-o", library]
    subprocess.run(command, check=True)
    clamp = ctypes.PyDLL(str(library)).clamp
    return lambda tensor: clamp(ctypes.py_object(tensor))


# Each worker would compile the C++ again.
@pytest.fixture(
    params=["numpy", "pointer", pytest.param("cpp", marks=pytest.mark.xdist_group("C"))]
)
def kernel(request):
    simple = {"numpy": through_numpy, "pointer": through_a_pointer}
    return simple.get(request.param) or request.getfixturevalue("through_cpp")


def edits_a_result(kernel):
    def twist(layer, h):
        scaled = h * 1.5
        kernel(scaled)
        return scaled

    return twist


@pytest.mark.slow
def test_a_kernel_that_edits_a_result(kernel):
    plan = assert_exact(lambda: network(edits_a_result(kernel)))
    edited = [d for d in plan.decisions if d.node.endswith(":mul")]  # Those outside regions.
    assert edited and all(d.action == "keep" and "raw pointer" in d.reason for d in edited)


@pytest.mark.slow
def test_a_kernel_that_overwrites_what_an_op_has_read(kernel):
    def twist(layer, h):
        scaled = h * 1.5
        early = scaled + 1
        kernel(scaled)
        return early * (scaled + 2)

    assert_exact(lambda: network(twist))


def test_a_kernel_that_fills_an_empty_tensor():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            out = torch.empty_like(h)
            np.multiply(h.detach().numpy(), 2, out=out.numpy())
            return out

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    assert_exact(lambda: network(lambda layer, h: Double.apply(h)))


def test_a_kernel_on_an_untraced_path_is_exact_or_loud(kernel):
    model, plain = planned(network(edits_a_result(id))), network(edits_a_result(kernel))
    for layer in model:
        layer.twist = edits_a_result(kernel)
    if kernel is through_numpy:
        with pytest.warns(match="over its budget"):
            one_step(model, 0), one_step(plain, 0)
        assert torch.equal(model[0].expand.weight.grad, plain[0].expand.weight.grad)
    else:
        with pytest.raises(PlannerError, match="raw pointer"):
            one_step(model, 0)


def test_a_custom_op_runs_once():
    calls = []

    @torch.library.custom_op("planner_tests::stamp", mutates_args=())
    def stamp(h: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return h + len(calls)

    stamp.register_fake(torch.empty_like)
    stamp.register_autograd(lambda ctx, gradient: gradient)

    def step(model, number):
        calls.clear()
        return [one_step(model, number).detach(), len(calls)]

    plan = assert_exact(lambda: network(lambda layer, h: stamp(h)), step)
    assert "custom op" in next(d.reason for d in plan.decisions if d.node == "1:stamp")


class Doubler(collections.Counter):
    def kernel(self, h):
        self["calls"] += 1
        return h * 2


@pytest.mark.slow
@pytest.mark.parametrize("is_a_method", [False, True])
def test_the_effects_of_a_python_kernel_happen_once_though_it_is_replayed(is_a_method):
    def kernel(h):
        counts["calls"] += 1
        return h * 2

    def step(model, number):
        before = counts["calls"]
        return [one_step(model, number).detach(), counts["calls"] - before]

    counts = Doubler()
    with torch.library._scoped_library("planner_effects", "DEF") as library:
        name = "planner_effects::" + library.define("double(Tensor h) -> Tensor")
        library.impl(name, counts.kernel if is_a_method else kernel, "CPU")
        torch.library.register_fake(name, torch.empty_like, lib=library)
        torch.library.register_autograd(name, lambda ctx, gradient: 2 * gradient, lib=library)
        plan = assert_exact(lambda: network(lambda _, h: torch.ops.planner_effects.double(h)), step)
    assert any(d.action == "checkpoint" for d in plan.decisions if d.node.endswith(":double"))
    assert counts["calls"] == 2 * 3 * LAYERS, "planning left a trace"


def one_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

    def twist(layer, h):
        shared = h.detach() * (rank + 1)
        before = h + shared
        dist.all_reduce(shared)
        return before * shared

    plan = assert_exact(lambda: network(twist))
    assert "collective" in next(d.reason for d in plan.decisions if d.node == "1:mul")
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_collective_between_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path,), nprocs=2)


class Tagged(torch.Tensor):
    pass


class Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pair):
        return pair.a + pair.b

    @staticmethod
    def backward(ctx, gradient):
        return TwoTensor(gradient, gradient)


def with_a_wrapper_subclass(layer, h):
    pair = TwoTensor(h.detach() * 2, h.detach() * 3)
    early = h + pair.a
    return early * Unwrap.apply(pair.mul_(2).cos())


def adjacency(layer):
    layer.adjacency = torch.eye(ROWS).roll(1, 0).to_sparse()


UNUSUAL = {
    "sparse": (lambda layer, h: torch.sparse.mm(layer.adjacency, h), adjacency),
    "sparse activation": (lambda layer, h: (h * (h > 0.95)).to_sparse().to_dense() + h, None),
    "function subclass": (lambda m, h: h.as_subclass(Tagged).exp().as_subclass(torch.Tensor), None),
    "wrapper subclass": (with_a_wrapper_subclass, None),
    "conjugate": (lambda m, h: (torch.complex(h, h.cos()).conj() * (h + 1j)).conj().imag, None),
    "strided views": (lambda layer, h: (h.T[1:] * h.T[:1]).T.sum(1, keepdim=True) * h, None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_tensors(name):
    assert_exact(lambda: network(*UNUSUAL[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_tensors_when_offloaded(name, tmp_path):
    assert_exact(lambda: network(*UNUSUAL[name]), recompute=False, offload_dir=tmp_path)


def shifting_backend(graph, inputs):
    """Stands for a compiler whose results differ from eager's, so that skipping it shows."""
    return lambda *args: [output + 0.125 for output in graph(*args)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", [shifting_backend, "aot_eager", "inductor"])
@pytest.mark.parametrize("form", ["function", "wrapped", "in place"])
def test_compiled_parts(form, backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")

    class Part(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(WIDE)

        def forward(self, h):
            return self.norm(h).exp() * 0.1

    def setup(layer):
        layer.part = Part()
        if form == "function":
            layer.part.forward = torch.compile(layer.part.forward, backend=backend)
        elif form == "wrapped":
            layer.part = torch.compile(layer.part, backend=backend)
        else:
            layer.part.compile(backend=backend)

    torch.compiler.reset()
    assert_exact(lambda: network(lambda layer, h: layer.part(h), setup), saves=0.2)
    model, compiled = planned(network(lambda layer, h: layer.part(h), setup)), []
    for number in range(4):
        one_step(model, number)
        model.zero_grad()
        compiled.append(torch._dynamo.utils.counters["frames"]["total"])
    assert compiled[1] == compiled[-1], "it compiles again in every step"
