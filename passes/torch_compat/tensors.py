"""Fake tensors, subclasses, version counters and storages."""

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage

from . import PLANNING, C, Private, needs
from .modes import Unobserved, dispatch_key

_FAKES = Private("torch._subclasses.fake_tensor")
_SCRIPT = Private("torch._C", "Planning a TorchScript module")
_DISPATCH, _PYTREE = Private("torch.utils._python_dispatch"), Private("torch.utils._pytree")

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
else:
    FakeTensor, FakeTensorMode = _FAKES.FakeTensor, _FAKES.FakeTensorMode

CAN_SWAP_MEMORY = hasattr(UntypedStorage, "_swap_data_ptr_")
no_torch_function = C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves everything to `__torch_dispatch__`."""
wrapper_subclass = Private("torch:Tensor", "Slicing a loss")._make_wrapper_subclass
has_storage: Callable[[Tensor], bool] = C._has_storage
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
address_of: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")
"""Tells storages apart while they live, fake ones too."""
storage_address: Callable[[Tensor], int] = C._storage_address
"""That of a tensor's storage, which gets no Python object by this."""


class Composed(Tensor):
    """A wrapper subclass of ours."""

    def parts(self) -> list[Tensor]:
        """The plain tensors that it keeps alive."""
        raise NotImplementedError


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def versioned_alias(tensor: Tensor) -> Tensor:
    """A detached alias that shares the version counter, which `detach` inside a mode does not."""
    if not C._dispatch_tls_is_dispatch_key_excluded(key := dispatch_key("ADInplaceOrView")):
        return tensor.detach()
    with C._SetExcludeDispatchKeyGuard(key, False):
        return tensor.detach()


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """What a sparse tensor or a wrapper subclass is made of; None if it has its own storage."""
    if isinstance(tensor, Composed):
        return tensor.parts()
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
    if _DISPATCH.is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return [part for part in parts if isinstance(part, Tensor)]
    if handles_dispatch(type(tensor)):
        return [part for part in vars(tensor).values() if isinstance(part, Tensor)] or None
    return None if C._has_storage(tensor) and not tensor._is_zerotensor() else []


def handles_dispatch(kind: type) -> bool:
    handler = getattr(kind, "__torch_dispatch__", None)
    return kind is not FakeTensor and handler is not C._disabled_torch_dispatch_impl


@needs(PLANNING)
def new_fake_mode() -> FakeTensorMode:
    """Its tensors raise when asked for a pointer, instead of handing null to a kernel."""
    import torch._functorch.config as config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def state_of_fake(tensor: FakeTensor) -> dict[str, Any]:
    """Of one that has just been made. It is the same for all on its device."""
    return dict(vars(tensor))


def fake_with(state: dict[str, Any], meta: Tensor, device: torch.device) -> Tensor:
    """What `FakeTensor` makes for a mode from `new_fake_mode`, without its checks."""
    fake = Tensor._make_subclass(
        FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device
    )
    C._set_throw_on_mutable_data_ptr(fake)
    vars(fake).update(state)
    return fake


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def has_aliases(storage: UntypedStorage) -> bool:
    """Whether several tensors use it. The Python object counts as a user too."""
    return C._storage_Use_Count(address_of(storage)) > 2


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return _PYTREE.tree_map_only(Tensor, change, tree)


def map_chosen(changes: Mapping[int, Any], tree: Any) -> Any:
    """`changes` go by id, and may be for whole containers."""
    return _PYTREE.tree_map(
        lambda x: changes.get(id(x), x), tree, is_leaf=lambda x: id(x) in changes
    )


def script_attributes(module: torch.ScriptModule) -> dict[str, Any]:
    return dict(_SCRIPT._jit_debug_module_iterators(module)["named_attributes"])
