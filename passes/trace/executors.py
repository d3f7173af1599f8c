"""The two ways to run a traced op: on fake tensors where that works, and on real ones otherwise."""

import gc
import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from cost_models.call import TensorSpec
from cost_models.op_facts import OPAQUE_WORKSPACES

from ..devices.base import Bytes, Device
from ..introspect.checksums import checksum
from ..introspect.ops import OPS, OpInfo
from ..introspect.tensors import as_bytes, is_bare, is_plain, map_items, storages_of, tensors_in
from ..introspect.user_code import users_line
from ..ir.errors import StateLeak
from ..sandbox.rng import run_with_private_rng
from ..torch_compat.mock_collectives import run_mock_collective
from ..torch_compat.modes import Unobserved, without_function_modes
from ..torch_compat.tensors import (
    FakeTensor,
    FakeTensorMode,
    fake_with,
    new_fake_mode,
    no_torch_function,
    state_of_fake,
)
from .fake_results import FakeResults

# Masks and positions stay real up to this size, because models branch on their values.
_MAX_REAL_BYTES = 32 << 20


class NeedsRealData(Exception):
    """The step cannot be traced on fake tensors. The message says why."""


class NeedsRealKernels(NeedsRealData):
    """It runs compiled code, which takes no fake tensors in backward either."""


class RealExecutor:
    """Runs every op. The tracer drops what autograd saves, so few activations are ever held."""

    has_real_weights = True

    def __init__(self, device: Device, is_made_up: bool = False, is_apart: bool = False) -> None:
        self.device, self._is_apart = device, is_apart
        self._checks_indices = is_made_up and not device.kind.is_host
        self._views: dict[int, tuple[Tensor, Tensor]] = {}
        self._backups: dict[UntypedStorage, tuple[Bytes, int]] = {}

    def stand_in(self, tensor: Tensor) -> Tensor:
        """An alias with a version counter and a gradient of its own."""
        if not isinstance(tensor, nn.Parameter):
            for storage in storages_of(tensor):
                self.back_up(storage)  # A raw kernel may write to it unseen.
        return tensor.data

    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.is_collective and self._is_apart:
            return run_mock_collective(op, args, kwargs)
        if self._checks_indices and info.takes_indices:
            # On the host a bad index raises. On a card it would end the process's context.
            on_host = map_items(Tensor, _on_host, (*args, *kwargs.values()))
            op(*on_host[: len(args)], **dict(zip(kwargs, on_host[len(args) :], strict=True)))
        return run_with_private_rng(op, info, args, kwargs)

    def view(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def has_values(self, tensor: Tensor) -> bool:
        return True

    def blank(self, spec: TensorSpec, offset: int, device: torch.device) -> Tensor:
        """Stands for a saved tensor in backward, where only sizes matter."""
        with Unobserved():
            flat = torch.zeros(offset + spec.span, dtype=spec.dtype, device=device)
            return flat.as_strided(spec.shape, spec.stride, offset).data

    def back_up(self, storage: UntypedStorage) -> None:
        """Call before the first write to a storage that was there before the step."""
        if storage.device.type != "meta" and storage not in self._backups:
            with Unobserved():
                copy = np.empty(storage.nbytes(), np.uint8)
                torch.from_numpy(copy).copy_(as_bytes(storage))
                self._backups[storage] = copy, int(checksum(storage))

    def back_up_view(self, tensor: Tensor) -> None:
        """Call before `set_`, which passes by the stand-ins."""
        with Unobserved():
            self._views.setdefault(id(tensor), (tensor, tensor.data))

    def restore(self) -> None:
        with Unobserved():
            while self._views:
                tensor, view = self._views.popitem()[1]
                tensor.data = view
            for storage, (backup, before) in self._backups.items():
                is_resized = storage.nbytes() != backup.nbytes
                if is_resized:
                    storage.resize_(backup.nbytes)
                if is_resized or int(checksum(storage)) != before:  # It may be read-only.
                    as_bytes(storage).copy_(torch.from_numpy(backup))
        self._backups.clear()


def _on_host(tensor: Tensor) -> Tensor:
    """Only integers are worth copying."""
    if tensor.is_floating_point():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return tensor.to("cpu", copy=True)


class FakeExecutor(RealExecutor):
    """Parameters are fake, and so is whatever is computed from them. The rest runs for real.

    The fake mode is entered for one op at a time: libraries take other branches under it.
    """

    has_real_weights = False

    def __init__(self, device: Device, is_made_up: bool = False, is_apart: bool = False) -> None:
        super().__init__(device, is_made_up, is_apart)
        self._collections, self._mode = gc.get_stats(), new_fake_mode()
        self._results, self._states = FakeResults(), dict[torch.device, Any]()
        self._fake_storages: dict[UntypedStorage, UntypedStorage] = {}
        # Real storages into which a fake value has been written.
        self._stale: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not (isinstance(tensor, nn.Parameter) or tensor.requires_grad or tensor.is_meta):
            return tensor.data
        if not (is_bare(tensor) or (isinstance(tensor, nn.Parameter) and is_plain(tensor))):
            raise NeedsRealData("a parameter is sparse or a tensor subclass")
        real = tensor.untyped_storage()
        shared = self._fake_storages.setdefault(real, UntypedStorage(real.nbytes(), device="meta"))
        meta = torch.empty(0, dtype=tensor.dtype, device="meta")
        meta.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())
        return self._fake(meta, tensor.device)

    def _fake(self, meta: Tensor, device: torch.device) -> Tensor:
        if known := self._states.get(device):
            return fake_with(known[0], meta, known[1])
        fake = FakeTensor(self._mode, meta, self.device.place if device.type == "meta" else device)
        self._states[device] = state_of_fake(fake), fake.device
        return fake

    def restore(self) -> None:
        super().restore()
        expire(self._mode, gc.get_stats() == self._collections)

    def has_values(self, tensor: Tensor) -> bool:
        if isinstance(tensor, FakeTensor) or tensor.is_meta or tensor.requires_grad:
            return False
        return not any(storage in self._stale for storage in storages_of(tensor))

    def blank(self, spec: TensorSpec, offset: int, device: torch.device) -> Tensor:
        with Unobserved():
            flat = torch.empty(offset + spec.span, dtype=spec.dtype, device="meta")
            meta = flat.as_strided(spec.shape, spec.stride, offset).data
        return self._fake(meta, device)

    def view(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (args and type(args[0]) is FakeTensor):
            return op(*args, **kwargs)
        with without_function_modes():
            return self._results.of(op, info, args, kwargs, partial(op, *args, **kwargs))

    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.is_view:
            return op(*args, **kwargs)
        if info.is_collective or info.name in OPAQUE_WORKSPACES:
            raise NeedsRealData(f"fake tensors cannot describe {info.name}")
        tensors = tensors_in((*args, *kwargs.values()))
        if any(tensor.layout is not torch.strided for tensor in tensors):
            raise NeedsRealData("the step uses sparse tensors")
        if all(map(self.has_values, tensors)):
            if info.written or not info.allocates:
                return super().run(op, info, args, kwargs)
            try:
                fake = self._run_fake(op, args, kwargs)
            except RuntimeError:  # Its size depends on values, which are at hand.
                return super().run(op, info, args, kwargs)
            size = sum(t.numel() * t.element_size() for t in tensors_in([fake]))
            return fake if size > _MAX_REAL_BYTES else super().run(op, info, args, kwargs)
        for tensor in info.written_tensors(args, kwargs):
            self._stale.update(storages_of(tensor))
        result = self._run_fake(op, args, kwargs)
        if any(tensor.layout is not torch.strided for tensor in tensors_in([result])):
            raise NeedsRealData("the step uses sparse tensors")
        return result

    def _run_fake(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._results.of(op, OPS[op], args, kwargs, partial(self._in_mode, op, args, kwargs))

    def _in_mode(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        originals: dict[int, Tensor] = {}

        def to_fake(tensor: Tensor) -> Tensor:
            if isinstance(tensor, FakeTensor):
                return tensor
            fake = self.blank(TensorSpec.of(tensor), 0, tensor.device)
            originals[id(fake)] = tensor
            return fake

        args = map_items(Tensor, to_fake, args)
        kwargs = dict(zip(kwargs, map_items(Tensor, to_fake, kwargs.values()), strict=True))
        with self._mode:
            result = op(*args, **kwargs)
        return originals.get(id(result), result)  # An in-place op returns its own argument.


class Expired(Tensor):
    """What a fake tensor becomes once planning is over, should anything still hold it."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.prim.device.default:
            return torch.device("cpu")
        raise StateLeak(
            f"{op.name()} at {users_line()} reads a tensor that the step made while it was being "
            "planned, and put where planning could not take it back. Return that tensor from the "
            "step, and store it in the loop."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor left over from planning>"


def expire(mode: FakeTensorMode, are_young: bool) -> None:
    """`are_young` if the collector has not run since the mode was made."""
    for thing in gc.get_objects(0 if are_young else None):
        if type(thing) is FakeTensor and vars(thing).get("fake_mode") is mode:
            vars(thing).clear()
            thing.__class__ = Expired  # type: ignore[assignment]
