"""The cheaper kernels give the bits and the layout of those that they stand for."""

import itertools
import math

import pytest
import torch

from passes.devices import cpu_shortcuts

SAFE_SOFTMAX = torch.ops.aten._safe_softmax.default


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("odd", [0.0, -math.inf, math.inf, math.nan])
def test_softmax(dtype, odd):
    shapes = (2, 3, 5, 37), (1, 4, 1, 9), (3, 1, 7, 1), (300,)
    for shape, dim, share in itertools.product(shapes, (-1, 0), (0.1, 0.9)):
        assert_as_the_safe_kernel(dtype, shape, dim, odd, share)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_takes_the_safe_kernel():
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)])
    assert cpu_shortcuts.run(SAFE_SOFTMAX, "_safe_softmax", (x, -1))[1] is SAFE_SOFTMAX


def assert_as_the_safe_kernel(dtype, shape, dim, odd, share):
    generator = torch.Generator().manual_seed(0)
    x = 30 * torch.randn(shape, generator=generator, dtype=dtype)
    x.masked_fill_(torch.rand(shape, generator=generator) < share, odd)
    expected = SAFE_SOFTMAX(x, dim)
    result, replay = cpu_shortcuts.run(SAFE_SOFTMAX, "_safe_softmax", (x, dim))
    results = [result, replay(x, dim)]
    if replay in cpu_shortcuts.TAKING_OUT:
        results.append(cpu_shortcuts.TAKING_OUT[replay](x, dim, out=x))
    for each in results:
        assert each.stride() == expected.stride()
        assert each.untyped_storage().tolist() == expected.untyped_storage().tolist()
