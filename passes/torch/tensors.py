"""Tensors and the storages behind them."""

import ctypes
import dataclasses
import functools
import gc
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses import fake_tensor
from torch.optim import Optimizer
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import Dataset

from ..ir.errors import StateLeak
from . import KEYS, C
from .modes import Unobserved
from .user_code import users_line

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode

has_storage: Callable[[Tensor], bool] = C._has_storage
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
address_of: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")
"""Tells storages apart while they live, fake ones too."""
DATA: Any = Tensor.data
"""torch's own descriptor."""
_TRACKS_VERSIONS = KEYS.ADInplaceOrView


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def versioned_alias(tensor: Tensor) -> Tensor:
    """A detached alias that shares the version counter, which `detach` inside a mode does not."""
    with C._SetExcludeDispatchKeyGuard(_TRACKS_VERSIONS, False):
        return tensor.detach()


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """What a sparse tensor or a wrapper subclass is made of; None if it has its own storage."""
    if tensor.layout is torch.sparse_coo:
        with Unobserved():
            return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        with Unobserved():
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        with Unobserved():
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_nested and tensor.layout is torch.strided:
        return None
    if _python_dispatch.is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in parts if isinstance(part, Tensor)]
    if handles_dispatch(type(tensor)):
        return [part for part in vars(tensor).values() if isinstance(part, Tensor)] or None
    return None if C._has_storage(tensor) and not tensor._is_zerotensor() else []


def handles_dispatch(kind: type) -> bool:
    handler = getattr(kind, "__torch_dispatch__", None)
    return kind is not FakeTensor and handler is not C._disabled_torch_dispatch_impl


def new_fake_mode() -> FakeTensorMode:
    """Its tensors raise when asked for a pointer, instead of handing null to a kernel."""
    import torch._functorch.config as config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


class Expired(Tensor):
    """What a fake tensor becomes once planning is over, should anything still hold it."""

    __torch_function__ = C._disabled_torch_function_impl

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


def fake_of_meta(mode: FakeTensorMode, meta: Tensor, device: torch.device) -> Tensor:
    return FakeTensor(mode, meta, device)


# Slicing the address space is the quickest way to some of its bytes.
_HOST_BYTES = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
_PLAIN_TYPES = (Tensor, nn.Parameter, FakeTensor)


def is_bare(tensor: Tensor) -> bool:
    """Of no subclass, and plain but for having been made in inference mode."""
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return (
        type(tensor) in _PLAIN_TYPES and is_strided and (tensor.is_inference() or is_plain(tensor))
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage, a dtype, an offset, sizes and strides tell kernels all about it."""
    kind = type(tensor)
    return (
        (kind in _PLAIN_TYPES or not (handles_dispatch(kind) or nn.parameter.is_lazy(tensor)))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not tensor.is_inference()
    )


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    if is_plain(tensor) or (parts := inner_tensors(tensor)) is None:
        return [tensor.untyped_storage()]
    return [storage for part in parts for storage in storages_of(part)]


def memory_of(storage: UntypedStorage) -> memoryview:
    """The bytes of a CPU storage. Unlike `numpy()`, this leaves no mark on it."""
    start = storage.data_ptr()
    return _HOST_BYTES[start : start + storage.nbytes()]


HOMES: weakref.WeakKeyDictionary[UntypedStorage, Any] = weakref.WeakKeyDictionary()
"""The host memory of each offloaded state, as an array. See `homes.py`."""

CAN_SWAP_MEMORY = hasattr(UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def is_away(storage: UntypedStorage) -> bool:
    return storage in HOMES and HOMES[storage].ctypes.data == storage.data_ptr()


def has_aliases(storage: UntypedStorage) -> bool:
    """Whether several tensors use it. The Python object counts as a user too."""
    return C._storage_Use_Count(address_of(storage)) > 2


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an op's arguments or results, which nest only in lists and tuples."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def map_items(kind: type, change: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    """An op's arguments, with `change` applied to those of the given type."""
    return [
        change(value)
        if isinstance(value, kind)
        else map_items(kind, change, value)
        if isinstance(value, (list, tuple))
        else value
        for value in values
    ]


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def viewing(storage: UntypedStorage, like: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def find_tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in an input or output, through containers and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from find_tensors(item)
    elif dataclasses.is_dataclass(value):
        for member in dataclasses.fields(value):
            yield from find_tensors(getattr(value, member.name, None))


def tensors_of_batch(value: Any, depth: int = 4) -> Iterator[Tensor]:
    """Also those in the attributes of objects, such as graphs."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_of_batch(item, depth)
    elif depth:
        for item in attributes_of(value).values():
            yield from tensors_of_batch(item, depth - 1)


def attributes_of(value: Any) -> dict[str, Any]:
    """Those of an object that may be part of a batch."""
    if isinstance(value, _NO_PART_OF_A_BATCH):
        return {}
    names = [slot.__name__ for slot in slots_of(type(value))]  # type: ignore[arg-type]
    return {
        **getattr(value, "__dict__", {}),
        **{name: getattr(value, name, None) for name in names},
    }


_NO_PART_OF_A_BATCH = (int, float, str, type, types.ModuleType, nn.Module, Dataset, Optimizer)


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> list[Any]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [m for own in declared for m in own.values() if type(m) is types.MemberDescriptorType]


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A nested tensor counts as flat."""
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, change, tree)


def map_chosen(changes: Mapping[int, Any], tree: Any) -> Any:
    """`changes` go by id, and may be for whole containers."""
    return _pytree.tree_map(
        lambda x: changes.get(id(x), x), tree, is_leaf=lambda x: id(x) in changes
    )


def count_elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_of_batch(batch))


_SMALL_BYTES = 1 << 10
_SMALL_NUMPY_BYTES = 64 << 10


def is_copied(tensor: Tensor) -> bool:
    """Small constants are copied onto the tape, so the loop or NumPy may go on to change them."""
    if tensor.requires_grad:
        return False
    storage = tensor.untyped_storage()
    limit = _SMALL_BYTES if storage.resizable() or storage in HOMES else _SMALL_NUMPY_BYTES
    return storage.nbytes() <= limit


def covers(tensor: Tensor) -> bool:
    """Whether every byte of its storage is one of its elements."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
