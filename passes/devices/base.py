"""What the planner asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from cost_models.call import Call
from cost_models.devices import DeviceKind

from ..introspect.ops import OpInfo
from ..ir import PathLike
from .extents import HostBudget

Wait = Callable[[], None]
"""After it returns, the training thread may use or free the copy's device storage."""


class Store(Protocol):
    """Where offloaded storages wait. It only starts copies, and never decides when."""

    def copy_out(self, storage: UntypedStorage) -> tuple[Any, Wait]:
        """Also returns the host buffer, which goes back to the pool when it is dropped.

        It raises `HostIsFull` rather than pass its budget.
        """

    def copy_in(self, buffer: Any) -> tuple[UntypedStorage, Wait]:
        """Into a new storage. The buffer's `copy_out` has been waited for."""


Bytes = NDArray[np.uint8]


class HostMemory(Protocol):
    """Where offloaded states live."""

    def reserve(self, nbytes: int) -> Bytes:
        """It starts at a page, and is given back when no view of it is left."""

    def mapped(self, host_array: Bytes) -> UntypedStorage:
        """The same bytes as a storage of the device."""

    def copy_out(self, target: Tensor, source: Tensor) -> Wait: ...

    def copy_in(self, target: Tensor, source: Tensor) -> Wait: ...

    def beside(self, work: Callable[[], Any]) -> tuple[Any, Wait]:
        """Queue work that reads this memory, without holding up the training thread's own."""


class Allocated(NamedTuple):
    now: int
    peak: int


class Device(ABC):
    kind: DeviceKind
    autocast_key: str
    fuses_class_weights = False
    """Its `nll_loss` multiplies by them and sums with a single rounding."""

    def __init__(self, place: torch.device) -> None:
        self.place = place if place.type == self.kind.name else torch.device(self.kind.name)

    def __str__(self) -> str:
        return str(self.place)

    def holds(self, storage: UntypedStorage | Tensor) -> bool:
        """A step on an accelerator has tensors on the host too, which no budget counts."""
        return storage.device.type == self.kind.name

    # Rules about its kernels, for which it need not be at hand

    def why_not_replayed(self, info: OpInfo, args: tuple[Any, ...]) -> str | None:
        """Why a second run of this call might give other bits."""
        return None

    def least_rows_of_a_sum(self, is_inner: bool, is_realigned: bool) -> int | None:
        """From how many rows on each is summed in one order. None if from no number on.

        `is_inner` if each sum is over neighbours. `is_realigned` if the rows have been copied.
        """
        return 1 if is_inner else torch.get_num_threads()  # Fewer are split across the rows.

    def aligned_rows(self, row_elements: int) -> int:
        """Slices must start at multiples of this, for each row to be summed as in the whole."""
        return 1

    def can_probe(self, call: Call) -> bool:
        """Whether the worst that made-up data can do to this call is an exception."""
        return True

    def settings(self) -> tuple[str, ...]:
        """The global switches, now on, that change what its kernels take or what is replayed."""
        return ()

    def tries_kernels(self) -> bool:
        """Whether a first call times several kernels, in all the free memory that they want."""
        return False

    # Its generator and its queue

    @abstractmethod
    def generator(self) -> torch.Generator: ...

    def stream(self) -> Hashable:
        """The one that work is queued on now. The default one is None."""
        return None

    def on_stream(self, stream: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self) -> None:
        torch.get_device_module(self.place).synchronize(self.place)

    # Its memory

    @abstractmethod
    def peak_bytes(self, work: Callable[[], object], resident: Iterable[UntypedStorage]) -> int:
        """The allocator's peak during `work`."""

    @abstractmethod
    def taken_bytes(self, work: Callable[[], object]) -> int:
        """At least the most that `work` had taken at once. The user's statistics are not reset."""

    def allocated(self) -> Allocated:
        """Only an accelerator keeps this count. The user's statistics are not reset."""
        raise NotImplementedError

    def release_cache(self) -> None:  # noqa: B027
        """Give back what its allocator holds unused."""

    @abstractmethod
    def new_store(self, directory: PathLike | None, budget: HostBudget) -> Store: ...

    @abstractmethod
    def host_memory(self, directory: PathLike | None) -> HostMemory: ...

    def card(self) -> dict[str, Any]:
        """What an accelerator says of itself, as fields of a hardware file."""
        return {}

    def available_bytes(self) -> int | None:
        """What could still be allocated, if the device knows."""
        return None

    def can_expand_segments(self) -> bool:
        """Whether its allocator may be kept from fragmenting."""
        return False

    def expanding_segments(self) -> AbstractContextManager[None]:
        """Do that, if it may."""
        return nullcontext()
