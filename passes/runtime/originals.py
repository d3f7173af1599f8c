"""Follow a dropped tensor until it is freed, to know what autograd would have read in backward."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor, UntypedStorage

from ..devices import device_at
from ..introspect.checksums import Checksum, checksum, host_checksum
from ..introspect.tensors import DATA, as_bytes
from ..ir.errors import PlannerError
from ..patches import Patch, attribute_set
from ..torch_compat.compiler import never_a_compiled_frame
from ..torch_compat.modes import Unobserved
from ..torch_compat.tensors import has_storage

_ON_THE_HOST: Hashable = object()


class Original:
    __slots__ = ("__weakref__", "_storage", "inputs", "is_rebound", "last_checksum", "stream")

    def __init__(self, storage: UntypedStorage, is_on_host: bool) -> None:
        self._storage = weakref.ref(storage)
        self.stream = _ON_THE_HOST if is_on_host else device_at(storage.device).stream()
        self.inputs: list[weakref.ref[Tensor]] = []
        """The tensors that view it, and that an op has saved as its inputs."""
        self.is_rebound = False
        """Autograd holds those themselves, so it would have followed `tensor.data = other`."""
        self.last_checksum: Checksum | None = None

    @staticmethod
    def of(saved: Tensor, storage: UntypedStorage, is_an_input: bool) -> "Original":
        """`is_an_input` of the op that saves it, and not one of its results."""
        if not (type(storage) is _Watched and (original := _original_of(storage))):
            vars(storage)["original"] = weakref.ref(original := Original(storage, saved.is_cpu))
            storage.__class__ = _Watched
        if is_an_input:
            original.inputs.append(weakref.ref(saved))
        return original

    @property
    def storage(self) -> UntypedStorage | None:
        return self._storage()

    def checksum(self) -> Checksum:
        """Of its content now, or at its end."""
        if (storage := self._storage()) is not None:
            return checksum(storage)
        if self.last_checksum is None:
            raise PlannerError("The forward was interrupted while it freed a tensor. Run it again.")
        return self.last_checksum


def _original_of(storage: UntypedStorage) -> Original | None:
    return (reference := vars(storage).get("original")) and reference()


class _Watched(UntypedStorage):
    """Only a finalizer can still read a storage that is being freed. A weak reference cannot."""

    __slots__ = ()

    # torch tells storages by their exact type, so its copies and pickles are plain ones.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return UntypedStorage(*args, **kwargs)

    def __reduce__(self) -> Any:
        return Tensor.untyped_storage, (as_bytes(self.clone()),)

    @never_a_compiled_frame
    def __del__(self) -> None:
        if original := _original_of(self):
            if original.stream is _ON_THE_HOST:
                original.last_checksum = host_checksum(self)
                return
            with device_at(self.device).on_stream(original.stream):
                original.last_checksum = checksum(self)


class _Data:
    """Stands in for `Tensor.data`, since an assignment to that is no op and bumps no version."""

    @never_a_compiled_frame
    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        return DATA.__get__(tensor, owner)

    @never_a_compiled_frame
    def __set__(self, tensor: Tensor, other: Tensor) -> None:
        with Unobserved():
            original = has_storage(tensor) and _original_of(tensor.untyped_storage())
            if original and any(each() is tensor for each in original.inputs):
                original.is_rebound |= not (has_storage(other) and tensor.is_set_to(other))
        DATA.__set__(tensor, other)


watching_assignments = Patch(lambda: attribute_set(Tensor, "data", _Data()))
