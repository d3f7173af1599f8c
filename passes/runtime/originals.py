"""Follow a dropped tensor until it is freed, to know what autograd would have read in backward."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from ..devices import device_at
from ..introspect.checksums import Checksum, checksum
from ..introspect.grad_fns import is_saved_by_its_maker
from ..introspect.tensors import DATA, as_bytes
from ..ir.errors import PlannerError
from ..patches import Patch, attribute_set
from ..torch_compat.compiler import never_a_compiled_frame
from ..torch_compat.modes import Unobserved
from ..torch_compat.tensors import has_storage


class Original:
    last_checksum: Checksum | None = None
    is_rebound = False
    """Autograd holds an op's input itself, so it would have followed `tensor.data = other`."""

    def __init__(self, storage: UntypedStorage, is_cpu: bool) -> None:
        self._storage = weakref.ref(storage)
        self.is_cpu, self.stream = is_cpu, None if is_cpu else device_at(storage.device).stream()
        self.inputs: list[weakref.ref[Tensor]] = []

    @staticmethod
    def of(tensor: Tensor) -> "Original":
        """In a pack hook."""
        if not (original := _original_of(storage := tensor.untyped_storage())):
            vars(storage)["original"] = weakref.ref(original := Original(storage, tensor.is_cpu))
            storage.__class__ = _Watched
        if not is_saved_by_its_maker(tensor):
            original.inputs.append(weakref.ref(tensor))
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
            if original.is_cpu:
                original.last_checksum = checksum(self)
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
