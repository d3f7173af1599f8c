"""Change an attribute of torch or of a model for a while, and put it back."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple


class Patch:
    """It is made for its first user, and undone after its last."""

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self._change, self._undo = change, ExitStack()
        self._users, self._lock = 0, threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def attribute_set(owner: Any, name: str, value: object) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


class Slot(NamedTuple):
    """A place in a dict, such as a module's `forward`, and the function that it gives now."""

    holder: dict[Any, Any]
    key: Any
    function: Callable[..., Any]


@contextmanager
def replaced(changes: Iterable[tuple[Slot, Callable[..., Any] | None]]) -> Iterator[None]:
    """Put other functions in some slots for a while. None empties a slot."""
    before = []
    try:
        for (holder, key, _), function in changes:
            before.append((holder, key, holder.get(key)))
            _put(holder, key, function)
        yield
    finally:
        for holder, key, function in reversed(before):
            _put(holder, key, function)


def _put(holder: dict[Any, Any], key: Any, value: Any) -> None:
    if value is None:
        holder.pop(key, None)
    else:
        holder[key] = value


def remove_hooks(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()
