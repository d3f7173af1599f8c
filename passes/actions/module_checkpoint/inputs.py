"""`save_on_cpu` for a region's inputs, with a store that keeps to `host_budget`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ...devices.base import Device, Store
from ...devices.extents import HostIsFull
from ...introspect.tensors import as_bytes, is_plain
from ...torch_compat.modes import Unobserved


def save_in(store: Store, device: Device) -> saved_tensors_hooks:
    return saved_tensors_hooks(partial(_pack, store, device), partial(_unpack, store))


def _pack(store: Store, device: Device, tensor: Tensor) -> Any:
    with Unobserved():
        if not (is_plain(tensor) and device.holds(tensor) and tensor.numel()):
            return tensor.detach()
        dense = tensor.detach().contiguous()
        start = dense.storage_offset() * dense.itemsize
        try:
            buffer, wait = store.copy_out(dense.untyped_storage()[start : start + dense.nbytes])
        except HostIsFull:
            return tensor.detach()
        wait()
        return buffer, tensor.dtype, tensor.shape


def _unpack(store: Store, packed: tuple[Any, torch.dtype, torch.Size] | Tensor) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    buffer, dtype, shape = packed
    with Unobserved():
        storage, wait = store.copy_in(buffer)
        wait()
        return as_bytes(storage).view(dtype).view(shape)
