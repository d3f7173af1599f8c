"""Run an op on made-up data, where its bits depend on how the kernels at hand were compiled."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cost_models.call import Call, TensorSpec

from ...devices.base import Device
from ...introspect.tensors import map_items, tensors_in
from ...torch_compat.modes import run_as_inside_a_mode

if TYPE_CHECKING:
    from .forms import Form

_ELEMENTS, _ROWS = 2048, 19
_AGREES: dict[tuple[Call, Device], bool] = {}


@functools.lru_cache(maxsize=1024)
def agrees_in_vectors(call: Call, scalars: str) -> bool:
    """A CPU kernel finishes each thread's share with scalar code, which may round otherwise.

    A slice moves those ends. Operands with gaps take the scalar code throughout.
    """

    def results(gap: int, is_widened: bool) -> list[Tensor]:
        generator = np.random.default_rng(0)

        def made_up(spec: TensorSpec) -> Tensor:
            dtype = torch.float32 if is_widened and spec.dtype.is_floating_point else spec.dtype
            values = 2 * generator.standard_normal(_ELEMENTS if spec.shape else 1)
            values = values if dtype.is_floating_point else 1 + abs(values)
            tensor = torch.from_numpy(values.repeat(gap)).to(dtype)
            return tensor[::gap] if spec.shape else tensor[0]

        args = map_items(TensorSpec, made_up, call.args)
        values = map_items(TensorSpec, made_up, (value for _, value in call.kwargs))
        return tensors_in([call.op(*args, **dict(zip(dict(call.kwargs), values, strict=True)))])

    def agrees() -> bool:
        # Rounding to a narrower type would hide nearly all differences.
        return all(_are_same(results(1, wide), results(2, wide)) for wide in (False, True))

    return run_as_inside_a_mode(agrees)


def agrees_in_slices(form: Form, device: Device) -> bool:
    """A GPU's kernels vary by model and release."""

    def agrees() -> bool:
        generator = torch.Generator().manual_seed(0)
        whole = [
            torch.randn(spec.shape, generator=generator, device="cpu").to(device.place, spec.dtype)
            for spec in call.inputs
        ]
        dim, first = len(form.lead) - 1, max(2, form.aligned_rows)
        part = form.run((t.narrow(dim, first, _ROWS - first) for t in whole), _ROWS - first)
        return all(
            torch.equal(theirs.narrow(dim, first, _ROWS - first), ours)
            for theirs, ours in zip(form.run(whole, _ROWS), part, strict=True)
        )

    call = form.on_rows(_ROWS)
    if len(call.inputs[0].shape) > len(form.lead) + 1:  # Such rows are large, and never split.
        return True
    if (call, device) not in _AGREES:
        _AGREES[call, device] = run_as_inside_a_mode(agrees)
    return _AGREES[call, device]


def _are_same(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)
