"""The memory of work outside a training step, such as generation. It runs once, and is watched."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cost_models.call import Call

from ...devices.base import Device
from ...introspect.modules import on_module_calls
from ...introspect.ops import OPS, changes_under_a_mode
from ...introspect.tensors import described, is_bare, tensors_in
from ...torch_compat.modes import DispatchMode, Unobserved, set_function_mode
from .meter import LiveStorages

# In evaluation these run a fused kernel, unless a function mode is on.
_WITH_A_FAST_PATH = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention
# For the buffers of CPU kernels that no formula knows.
_MARGIN = 1.01
_OPS_ON_A_CARD = 50_000


class PhaseMeter:
    def __init__(self, device: Device, resident: Iterable[Tensor]) -> None:
        self.device, self.storages = device, LiveStorages(device)
        self.storages.note(resident)
        self.taken_bytes = 0
        """The most that the phase has added. It stays 0 if that could not be seen."""

    @contextmanager
    def measuring(self, first: nn.Module, is_new: bool) -> Iterator[None]:
        """It begins within a call of `first`.

        The CPU's allocator keeps no count, so there its ops are followed. A card's shows only a
        peak above all earlier ones, so there the first ops of a new phase are followed too.
        """
        self.storages.recount()
        is_host, start = self.device.kind.is_host, self.storages.nbytes
        before = None if is_host else self.device.allocated()
        may_hide = before is None or (is_new and before.peak > _MARGIN * before.now)
        ops = _Ops(self.device, self.storages, math.inf if is_host else _OPS_ON_A_CARD)
        with _SameKernels(ops).following(first) if may_hide else nullcontext():
            yield
        self.taken_bytes = int(_MARGIN * max(0, ops.peak_bytes - start))
        if before and (peak := self.device.allocated().peak) > before.peak:
            self.taken_bytes = peak - before.now


class _Ops(DispatchMode):
    def __init__(self, device: Device, storages: LiveStorages, remaining: float) -> None:
        super().__init__()
        self.remaining = remaining
        self._kind, self._storages, self.peak_bytes = device.kind, storages, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, info = op(*args, **(kwargs := kwargs or {})), OPS[op]
        self.remaining -= 1
        if not info.allocates:
            return result
        with Unobserved():
            made, given = tensors_in([result]), tensors_in(args)
            self._storages.note(tensor for tensor in made if not tensor.is_meta)
            level = self._storages.nbytes
            is_plain = self._kind.is_host and all(map(is_bare, made + given))
            if is_plain and level + sum(t.nbytes for t in made + given) > self.peak_bytes:
                arguments = described(args), described(tuple(kwargs.items()))
                call = Call(op, info.name, *arguments, described(made))
                level += self._kind.footprint(call, 0).scratch_bytes
        self.peak_bytes = max(self.peak_bytes, level)
        return result


class _SameKernels(TorchFunctionMode):
    """It takes the dispatch mode off for the calls that would then give other bits."""

    def __init__(self, ops: _Ops) -> None:
        super().__init__()
        self._ops, self._fast_paths, self._stop = ops, 0, ExitStack()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not changes_under_a_mode(func, args, kwargs or {}):
            return func(*args, **(kwargs or {}))
        self._ops.pop_from_under_others()
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._ops.push_under_others()

    def _around(self, module: nn.Module, change: int) -> None:
        if self._ops.remaining <= 0:
            self._stop.close()
        elif isinstance(module, _WITH_A_FAST_PATH):
            self._fast_paths = max(0, self._fast_paths + change)
            set_function_mode(self, not self._fast_paths)

    @contextmanager
    def following(self, first: nn.Module) -> Iterator[None]:
        hooks = on_module_calls(lambda m, _: self._around(m, 1), lambda m, _: self._around(m, -1))
        with self._stop, hooks:
            self._ops.push_under_others()
            self._stop.callback(self._ops.pop_from_under_others)
            set_function_mode(self, True)
            self._stop.callback(set_function_mode, self, False)
            self._around(first, 1)
            yield
