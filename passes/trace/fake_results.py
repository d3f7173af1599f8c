"""Make an op's fake results again from an equal call's. Most calls are repeats, block by block.

torch keeps such a cache too, but behind several slow layers of Python.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, Final, Literal, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..introspect.ops import OpInfo
from ..introspect.tensors import is_plain, tensors_in
from ..torch_compat.tensors import FakeTensor, address_of, fake_with, state_of_fake

_META = torch.device("meta")
_SCALARS = frozenset(
    {
        int,
        float,
        bool,
        str,
        type(None),
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
    }
)


class _Unusual(Exception):
    """More than sizes and scalars may decide this call's results."""


class _Result(NamedTuple):
    state: dict[str, Any]
    device: torch.device
    dtype: torch.dtype
    view: tuple[int, torch.Size, tuple[int, ...]]
    nbytes: int | None
    """Of its own storage. None if it views the first argument's."""


_ITSELF: Final = "the first argument"
_Made = _Result | Literal["the first argument"] | None


class FakeResults:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[type | None, list[_Made]]] = {}

    def of(
        self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """What `run` gives, which calls the op on fakes."""
        if (
            info.refusal
            or info.is_foreign
            or info.reads_values
            or torch.is_inference_mode_enabled()
        ):
            return run()
        try:
            key = op, torch.get_default_dtype(), _described((args, *kwargs.items()))
        except _Unusual:
            return run()
        if (known := self._known.get(key)) is not None:
            made = [_made(result, args) for result in known[1]]
            return known[0](made) if known[0] else made[0]
        result = run()
        kind = type(result) if isinstance(result, (list, tuple)) else None
        with suppress(_Unusual):
            if torch.Tag.inplace_view not in getattr(op, "tags", ()):  # Such as `t_`.
                self._known[key] = kind, _noted(result if kind else [result], args, kwargs)
        return result


def _described(values: Iterable[Any]) -> tuple[Any, ...]:
    """With their types, since 1 equals 1.0, and the two promote differently."""
    found: list[Any] = []
    for value in values:
        if (kind := type(value)) in _SCALARS:
            found += kind, value
        elif kind is list or kind is tuple:
            found.append(_described(value))
        elif isinstance(value, Tensor) and is_plain(value) and not _is_a_constant(value):
            where = value.storage_offset(), value.untyped_storage().nbytes(), value.device
            found.append((kind, value.dtype, value.shape, value.stride(), *where))
        else:
            raise _Unusual
    return tuple(found)


def _is_a_constant(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor and tensor.constant is not None


def _noted(results: Iterable[Any], args: Any, kwargs: dict[str, Any]) -> list[_Made]:
    given = tensors_in((*args, *kwargs.values()))
    taken = {address_of(tensor.untyped_storage()) for tensor in given}
    first = args[0] if args and type(args[0]) is FakeTensor else None
    noted: list[_Made] = []
    for tensor in results:
        if tensor is None or tensor is first:
            noted.append(None if tensor is None else _ITSELF)
            continue
        is_usual = type(tensor) is FakeTensor and is_plain(tensor) and not _is_a_constant(tensor)
        if not is_usual or tensor.requires_grad or any(tensor is each for each in given):
            raise _Unusual
        storage = tensor.untyped_storage()
        is_a_view = first is not None and storage is first.untyped_storage()
        if not is_a_view and address_of(storage) in taken:
            raise _Unusual
        taken.add(address_of(storage))
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        nbytes = None if is_a_view else storage.nbytes()
        noted.append(_Result(state_of_fake(tensor), tensor.device, tensor.dtype, view, nbytes))
    return noted


def _made(result: _Made, args: Any) -> Tensor | None:
    if not isinstance(result, _Result):
        return None if result is None else args[0]
    state, device, dtype, view, nbytes = result
    storage = args[0].untyped_storage() if nbytes is None else UntypedStorage(nbytes, device=_META)
    return fake_with(state, torch.empty(0, dtype=dtype, device=_META).set_(storage, *view), device)
