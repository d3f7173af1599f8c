"""The saved-tensor hooks. Only one pair is ever active, so this one serves all actions.

Hooks switch off autograd's check for in-place changes, so it is made here. A kept tensor is
packed as a bare `(tensor, version)`, since most saves are of that kind. As in autograd, an op's
input is held itself, so that backward sees an assignment to its `.data`.
"""

import functools
from typing import NoReturn

import torch
from torch import Tensor, UntypedStorage, nn

from ..introspect.grad_fns import is_saved_by_its_maker
from ..introspect.saved_tensor_hooks import HookSwitch
from ..introspect.tensors import DATA, is_plain
from ..torch_compat.compiler import never_a_compiled_frame
from ..torch_compat.modes import (
    Unobserved,
    has_dispatch_mode,
    has_function_mode,
    without_dispatch_modes,
    without_function_modes,
)
from ..torch_compat.tensors import address_of, has_storage, version_of, versioned_alias
from .originals import Original
from .replay import rebuild
from .tape import Tape
from .values import Tracked, mismatch, nothing, view_of

Kept = tuple[Tensor, int]


class Dropped:
    __slots__ = ("counter", "node", "version", "view")

    def __init__(self, node: Tracked, tensor: Tensor) -> None:
        self.node, self.view, self.version = node, view_of(tensor), version_of(tensor)
        self.counter: Tensor | None = None

    def watch(self, tensor: Tensor, storage: UntypedStorage, is_an_input: bool) -> None:
        """For as long as something else holds the original, which may then still be changed."""
        self.node.original = Original.of(tensor, storage, is_an_input)
        self.counter = versioned_alias(tensor)
        # Only its version counter is kept.
        DATA.__set__(self.counter, nothing(self.view[3], tensor.device))

    def in_place_of(self, tensor: Tensor) -> "Dropped":
        """As a pack hook."""
        return self

    def unpack(self) -> Tensor:
        if self.counter is not None and version_of(self.counter) != self.version:
            _changed_in_place(self.counter, self.view[0], self.version)
        node = self.node
        value, tape = node.value, node.value.tape
        if not tape.is_on_host:
            tape.check_stream(value.scope)
        tensor = rebuild(value, self.view)
        if tape.on_rebuilt:
            tape.on_rebuilt([tensor])
        if not value.unpacks or node() is not None:
            _check(node, tensor.untyped_storage())
        value.unpacks += 1
        if value.unpacks >= value.saves and (value.entry or value.packed):
            value.data, value.unpacks = None, 0  # The graph is retained, but this pass is done.
        return tensor


def _check(node: Tracked, storage: UntypedStorage) -> None:
    """Hold what came back to what autograd would have had."""
    original, tape = node.original, node.value.tape
    if original and original.is_rebound:
        raise mismatch(node.value.name)
    if storage is node() or (last := original.checksum() if original else node.last) is None:
        return
    found = tape.checksum(storage, node.nbytes) if node.written is None else node.written
    if not (type(last) is int and last == found):
        tape.comparisons.compare(last, found, functools.partial(mismatch, node.value.name))


class Hooks(HookSwitch):
    def __init__(self, tape: Tape) -> None:
        self.pack = functools.partial(_pack, tape)
        super().__init__(self.pack, unpack)


def kept(tensor: Tensor) -> Kept:
    return tensor, version_of(tensor)


@never_a_compiled_frame
def _pack(tape: Tape, tensor: Tensor) -> Kept | Dropped:
    if has_function_mode():
        with without_function_modes():
            return _pack(tape, tensor)
    kind = type(tensor)
    if kind is nn.Parameter:
        return tensor, version_of(tensor)
    if kind is not Tensor or not has_storage(tensor):
        with Unobserved():  # A subclass that only wraps Python's calls is plain underneath.
            if not tensor.is_leaf and is_plain(tensor):
                storage = tensor.untyped_storage()
                return _pack_strided(tape, tensor, storage, is_saved_by_its_maker(tensor))
        return tensor if tensor.is_leaf else tensor.detach(), version_of(tensor)
    is_a_result, storage = is_saved_by_its_maker(tensor), tensor.untyped_storage()
    if not (is_a_result or address_of(storage) in tape.tracked):
        return tensor, version_of(tensor)
    if has_dispatch_mode():
        with without_dispatch_modes():
            return _pack_strided(tape, tensor, storage, is_a_result)
    return _pack_strided(tape, tensor, storage, is_a_result)


def _pack_strided(
    tape: Tape, tensor: Tensor, storage: UntypedStorage, is_a_result: bool
) -> Kept | Dropped:
    """`is_a_result` if the op that saves it has made it."""
    if (saved := drop(tape, tensor, storage)) is None:
        return tensor.detach() if is_a_result else tensor, version_of(tensor)
    saved.watch(tensor, storage, not is_a_result)
    return saved


def drop(tape: Tape, tensor: Tensor, storage: UntypedStorage) -> Dropped | None:
    """A handle in its place, if the tape can bring it back."""
    node = tape.tracked.get(address_of(storage))
    if not (node and is_plain(tensor) and tape.is_current(node, tensor, storage)):
        return None
    node.value.saves += 1
    if not node.choice.action.replays:
        tape.pack(node, storage)
    return Dropped(node, tensor)


@never_a_compiled_frame
def unpack(saved: Kept | Dropped) -> Tensor:
    if has_function_mode() or has_dispatch_mode():
        with Unobserved():
            return _unpack_quietly(saved)
    if type(saved) is Dropped:
        return saved.unpack()
    if version_of(saved[0]) == saved[1]:  # type: ignore[index]
        return saved[0]  # type: ignore[index]
    return _unpack_quietly(saved)


def _unpack_quietly(saved: Kept | Dropped) -> Tensor:
    if isinstance(saved, Dropped):
        return saved.unpack()
    tensor, version = saved
    if version_of(tensor) != version:
        _changed_in_place(tensor, tensor.shape, version)
    return tensor


def _changed_in_place(tensor: Tensor, shape: torch.Size, expected: int) -> NoReturn:
    # This is autograd's error, not the planner's, so it keeps autograd's type and words.
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.type()} {list(shape)}] is at version {version_of(tensor)}; "
        f"expected version {expected} instead."
    )
