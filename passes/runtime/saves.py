"""The saved-tensor hooks. Only one pair is ever active, so this one serves all three actions."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import is_plain
from ..problem import How
from ..torch_private import (
    Unobserved,
    version_of,
    versioned_alias,
    without_dispatch_modes,
    without_function_modes,
)
from .region import Region
from .replay import rebuild
from .samples import sample
from .tape import Tape, covers
from .values import Cell, Layout


class Kept:
    """Hooks switch off autograd's check for in-place changes, so it is made here."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor, version: int) -> None:
        self.tensor, self.version = tensor, version

    def unpack(self) -> Tensor:
        self._check_version(self.tensor)
        return self.tensor

    def _check_version(self, sized: Tensor | Layout) -> None:
        with without_function_modes():
            version = version_of(self.tensor)
        if version != self.version:
            # This is autograd's error, not the planner's, so it keeps autograd's type and words.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{self.tensor.type()} {list(sized.shape)}] is at version "
                f"{version}; expected version {self.version} instead."
            )


class Dropped(Kept):
    """Its `tensor` has the version counter, but no storage."""

    __slots__ = ("__weakref__", "cell", "layout", "region")

    def __init__(self, tensor: Tensor, cell: Cell) -> None:
        super().__init__(versioned_alias(tensor), version_of(tensor))
        self.tensor.data = tensor.new_empty(0)
        self.cell, self.layout = cell, Layout(tensor)
        self.region: Region | None = None

    def unpack(self) -> Tensor:
        self._check_version(self.layout)
        region, self.region = self.region, None
        value = self.cell.value
        with Unobserved():
            if region and value.storage is None:
                tensor = region.replay()
            else:
                tensor = self.layout.over(rebuild(value))
        value.unpacks += 1
        if value.unpacks >= value.saves and (value.entry or value.parked):
            value.storage, value.unpacks = None, 0  # The graph is retained, but this pass is done.
        return tensor


class PlannedSaves(torch.autograd.graph.save_on_cpu):
    """`save_on_cpu` for the storages that the plan offloads: once each, with their strides."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        last_saves: dict[int, weakref.ref[Dropped]] = {}
        self._last_saves = last_saves

        def pack(tensor: Tensor) -> Kept:
            with without_function_modes():
                if not is_plain(tensor):
                    return Kept(tensor if tensor.is_leaf else tensor.detach(), version_of(tensor))
                return pack_plain(tensor)

        def pack_plain(tensor: Tensor) -> Kept:
            with without_dispatch_modes():
                storage = tensor.untyped_storage()
                cell = tape.cell_of(storage)
                if cell is None:
                    # A parameter is held itself, so that backward sees a swap of its `.data`.
                    itself = type(tensor) is nn.Parameter
                    return Kept(tensor if itself else versioned_alias(tensor), version_of(tensor))
                value = cell.value
                value.saves += 1
                if cell.choice.how is How.OFFLOAD:
                    tape.park(value, storage)
                elif value.entry and value.sample is None and _is_all_defined(tensor):
                    value.sample = sample(storage).clone()
                saved = Dropped(tensor, cell)
            last_saves[id(cell)] = weakref.ref(saved)
            return saved

        self.pack_hook, self.unpack_hook = pack, _unpack

    def open_regions(self) -> None:
        """Backward asks first for the last save of a value that no other dropped value needs."""
        with Unobserved(), torch.enable_grad():
            for reference in self._last_saves.values():
                saved = reference()
                if (
                    saved
                    and saved.cell.choice.how >= How.RECOMPUTE
                    and not saved.cell.value.is_read
                ):
                    saved.region = Region(saved.cell.value, saved.layout)


def _unpack(saved: Any) -> Tensor:
    return saved.unpack()


def _is_all_defined(tensor: Tensor) -> bool:
    # Kernels hand back opaque workspaces as bytes, and leave parts of them unwritten.
    return covers(tensor) and tensor.dtype is not torch.uint8
