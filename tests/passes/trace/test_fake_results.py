"""Fake results that are made again from an equal call's are those that real kernels give."""

from unittest import mock

import pytest
import torch

from passes.devices import device_at
from passes.introspect.ops import OPS
from passes.introspect.tensors import tensors_in
from passes.trace.executors import FakeExecutor

aten = torch.ops.aten
X, N = torch.zeros(4, 6), torch.zeros(4, 6, dtype=torch.int64)
IMAGE = torch.zeros(2, 3, 4, 4).to(memory_format=torch.channels_last)
CALLS = [
    (aten.mul.Tensor, N, 1),
    (aten.mul.Tensor, N, 1.0),
    (aten.mul.Tensor, N > 0, True),
    (aten.mul.Tensor, N > 0, 1),
    (aten.relu.default, X.t()),
    (aten.relu.default, X.t().contiguous()),
    (aten.relu.default, IMAGE),
    (aten.relu_.default, X),
    (aten.t_.default, X),
    (aten.max.dim, X, 1),
    (aten.slice.Tensor, X[1:], 1, 2, 5),
    (aten.slice.Tensor, X[:3], 1, 2, 5),
    (aten.split.Tensor, X, 3),
    (aten.view.dtype, X, torch.int16),
    (aten._conj.default, X.to(torch.complex64)),
    (aten.cat.default, [X, X[:1]]),
]


def described(op, args, result):
    given = tensors_in(args)[0]
    return type(result) in (list, tuple), [
        (t.shape, t.stride(), t.storage_offset(), t.dtype, t.is_conj(), t is given,
         t.untyped_storage().nbytes(), t.untyped_storage() is given.untyped_storage())
        for t in (*tensors_in([result]), given)
    ]  # fmt: skip


def faked(executor, value):
    if isinstance(value, list):
        return [faked(executor, item) for item in value]
    is_a_tensor = isinstance(value, torch.Tensor)
    return executor.stand_in(torch.nn.Parameter(value, False)) if is_a_tensor else value


def run(executor, op, values):
    args = tuple(faked(executor, value) for value in values)
    way = executor.view if OPS[op].is_view else executor.run
    return described(op, args, way(op, OPS[op], args, {}))


@pytest.fixture
def executor():
    executor = FakeExecutor(device_at("cpu"))
    yield executor
    executor.restore()


def test_first_and_repeated_calls_give_what_the_kernel_does(executor):
    for op, *values in CALLS * 2:
        args = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
        assert run(executor, op, values) == described(op, args, op(*args)), op


def test_a_repeated_call_does_not_enter_the_fake_mode(executor):
    with mock.patch.object(executor, "_in_mode", wraps=executor._in_mode) as slow:
        for _ in range(3):
            run(executor, aten.mm.default, [X, X.t()])
    assert slow.call_count == 1


def test_a_repeated_result_has_no_pointer_to_hand_out(executor):
    x = faked(executor, X)
    for _ in range(2):
        with pytest.raises(RuntimeError):
            executor.run(aten.relu.default, OPS[aten.relu.default], (x,), {}).data_ptr()
