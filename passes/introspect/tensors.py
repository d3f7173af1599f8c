"""Tensors and the storages behind them."""

import ctypes
import dataclasses
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from cost_models.call import TensorSpec

from ..torch_compat.tensors import FakeTensor, handles_dispatch, inner_tensors

DATA: Any = Tensor.data
"""torch's own descriptor."""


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
    return all_storages(parts)


def all_storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return [storage for tensor in tensors for storage in storages_of(tensor)]


def memory_of(storage: UntypedStorage, most: int | None = None) -> memoryview:
    """The bytes of a CPU storage. Unlike `numpy()`, this leaves no mark on it."""
    start, nbytes = storage.data_ptr(), storage.nbytes()
    return _HOST_BYTES[start : start + (nbytes if most is None or nbytes < most else most)]


HOST_STORAGE: weakref.WeakKeyDictionary[UntypedStorage, Any] = weakref.WeakKeyDictionary()
"""The host memory of each offloaded state, as an array."""


def is_offloaded(storage: UntypedStorage) -> bool:
    return storage in HOST_STORAGE and HOST_STORAGE[storage].ctypes.data == storage.data_ptr()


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


def described(value: Any) -> Any:
    """An op's argument or result, as a `Call` has it."""
    if isinstance(value, Tensor):
        strided = value.layout is torch.strided and not value.is_nested
        return TensorSpec.of(value) if strided else None
    if isinstance(value, (list, tuple)):
        return tuple(map(described, value))
    plain = (int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
    return value if isinstance(value, plain) else None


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
        for item in fields_of(value).values():
            yield from tensors_of_batch(item, depth - 1)


def fields_of(value: Any) -> dict[str, Any]:
    """Those of an object that may be part of a batch."""
    if isinstance(value, _NO_PART_OF_A_BATCH):
        return {}
    names = [slot.__name__ for slot in slots_of(type(value))]
    return {
        **getattr(value, "__dict__", {}),
        **{name: getattr(value, name, None) for name in names},
    }


_NO_PART_OF_A_BATCH = (int, float, str, type, types.ModuleType, nn.Module, Dataset, Optimizer)


def slots_of(kind: type) -> list[Any]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [m for own in declared for m in own.values() if type(m) is types.MemberDescriptorType]


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A nested tensor counts as flat."""
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)


def count_elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_of_batch(batch))


_SMALL_BYTES = 1 << 10
_SMALL_NUMPY_BYTES = 64 << 10


def is_small_constant(nbytes: int) -> bool:
    return nbytes <= _SMALL_BYTES


def is_copied(tensor: Tensor) -> bool:
    """Small constants are copied onto the tape, so the loop or NumPy may go on to change them."""
    if tensor.requires_grad:
        return False
    storage = tensor.untyped_storage()
    limit = _SMALL_BYTES if storage.resizable() or storage in HOST_STORAGE else _SMALL_NUMPY_BYTES
    nbytes = storage.nbytes()
    return nbytes <= limit if nbytes else not tensor.numel()  # A freed one may be refilled.


def covers(tensor: Tensor) -> bool:
    """Whether every byte of its storage is one of its elements."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
