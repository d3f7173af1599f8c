"""The real tensors that deferred work starts from, and the forward that they belong to."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from cost_models.call import TensorSpec

from ...introspect.checksums import Checksum, Comparisons, checksum, checksum_of_elements
from ...introspect.tensors import covers, is_copied
from ...ir.errors import PlannerError
from ...runtime.hooks import Dropped
from ...runtime.recorder import Recorder
from ...sandbox.stand_ins import has_stand_ins
from ...torch_compat.autocast import without_autocast
from ...torch_compat.autograd import active_pack_hook, current_backward, in_backward
from ...torch_compat.modes import (
    Unobserved,
    has_dispatch_mode,
    without_dispatch_modes,
    without_function_modes,
)
from ...torch_compat.tensors import address_of, version_of, versioned_alias

_WORD_BYTES = 8


class _Thread(threading.local):
    is_computing = False


THREAD = _Thread()


class Forward:
    """Until it ends, it holds the sources. Then the plan's hooks do, as if autograd saved them."""

    def __init__(self, recorder: Recorder | None, is_planned: bool = True) -> None:
        self._recorder = weakref.ref(recorder) if recorder else lambda: None
        self._is_planned, self.is_traced = is_planned, has_stand_ins()
        self.backward = current_backward()
        """The pass that it runs in, if any."""
        self.comparisons = Comparisons()
        self.before_reading = recorder.tape.before_reading if recorder else ()
        self._held: weakref.WeakValueDictionary[Hashable, Source] = weakref.WeakValueDictionary()

    @property
    def recorder(self) -> Recorder | None:
        return self._recorder()

    def can_defer(self) -> bool:
        """A mode of the user's must see each op. What the user's hooks save, they may run again."""
        recorder = self.recorder
        ours = self.is_traced + bool(recorder and recorder.is_on)
        if has_dispatch_mode() > ours or current_backward() not in (-1, self.backward):
            return False
        hook = active_pack_hook() if self._is_planned else None
        return not hook or bool(recorder and hook is recorder.hooks.pack)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """A plan counts each computation as one op. Without one, a trace has to see the slices."""
        was_computing, THREAD.is_computing = THREAD.is_computing, True
        try:
            with (
                without_dispatch_modes() if self._is_planned else nullcontext(),
                without_function_modes(),
                without_autocast(),
                torch.no_grad(),
            ):
                yield
        finally:
            THREAD.is_computing = was_computing

    def source(self, tensor: Tensor) -> Source:
        storage, span = tensor.untyped_storage(), TensorSpec.of(tensor).span
        if self.backward != current_backward():  # It is computed from before this pass ends.
            return Source(versioned_alias(tensor), self)
        key = address_of(storage), tensor.storage_offset(), span, tensor.dtype, _version(tensor)
        if (found := self._held.get(key)) is None:
            with self.computing():
                alias = tensor.detach() if tensor.is_inference() else versioned_alias(tensor)
                is_small = is_copied(tensor) and covers(tensor)
                found = Source(alias.clone() if is_small else alias, self, is_watched=not is_small)
            if torch.is_grad_enabled():
                found.note_content()
            if not is_small:
                self._held[key] = found
        return found

    def own(self, tensor: Tensor) -> Source:
        """For a result, which may be written to like any tensor."""
        source = Source(tensor, self)
        self._held[id(source)] = source
        return source

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """The sources that are first read in here are handed to the hooks right after."""
        outer, self._held = self._held, weakref.WeakValueDictionary()
        try:
            yield
            self._release()
        finally:
            self._held = outer

    def _release(self) -> None:
        recorder = self.recorder if torch.is_grad_enabled() else None
        for source in list(self._held.values()):
            source.note_content()
            if recorder:
                source.pack(recorder)
        self._held.clear()

    def end(self) -> None:
        self._release()
        self._recorder, self.backward = lambda: None, -1


class Source:
    """Slices start from it again, so it must not change, seen or unseen."""

    def __init__(self, tensor: Tensor, forward: Forward, is_watched: bool = False) -> None:
        self.saved: Tensor | Dropped = tensor
        self._forward, self._version, self._is_watched = forward, _version(tensor), is_watched
        self._checksum: Checksum | None = None
        self._is_released = False

    def note_content(self) -> None:
        if self._is_watched and self._checksum is None and not self._forward.is_traced:
            self._checksum = _checksum(self.tensor())

    def pack(self, recorder: Recorder) -> None:
        self._is_released = True
        if isinstance(packed := recorder.hooks.pack(self.tensor()), Dropped):
            self.saved = packed

    def tensor(self) -> Tensor:
        if isinstance(self.saved, Tensor):
            return self.saved
        with Unobserved():
            return self.saved.unpack()

    def unchanged(self) -> Tensor:
        tensor, forward = self.tensor(), self._forward
        is_freed = tensor.numel() and not tensor.untyped_storage().nbytes()
        if is_freed or (tensor is self.saved and _version(tensor) != self._version):
            raise _changed("in place")
        for before_reading in forward.before_reading if in_backward() else ():
            before_reading(tensor.untyped_storage())
        is_later = self._is_released or in_backward() or not forward.recorder
        if self._checksum is not None and is_later:
            forward.comparisons.compare(self._checksum, _checksum(tensor), _changed_unseen)
        return tensor


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _checksum(tensor: Tensor) -> Checksum:
    """Labels may be a part of a buffer that is being refilled, so only their elements count."""
    with Unobserved():
        if not tensor.is_floating_point():
            return checksum_of_elements(tensor.contiguous())
        start, size = int(tensor.storage_offset()) * tensor.itemsize, tensor.itemsize
        end, start = start + TensorSpec.of(tensor).span * size, start - start % _WORD_BYTES
        storage = tensor.untyped_storage()
        return checksum(storage[start:] if start else storage, end - start)


def _changed_unseen() -> PlannerError:
    return _changed("unseen (through .data, NumPy or a raw pointer)")


def _changed(how: str) -> PlannerError:
    if in_backward():
        return PlannerError(
            f"An input of a sliced loss or a tiled layer was changed {how} since the forward. "
            "Discard this step's gradients. Make that change after backward, pin the loss or "
            "layer to keep, or do not use sliced_loss."
        )
    return PlannerError(
        "This tensor is computed only when something reads it, and the weights or inputs that it "
        f"comes from were changed {how} before that. Read it before the optimizer steps, or pin "
        "the loss and its head to keep."
    )
