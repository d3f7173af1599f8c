"""Watch which code a step runs, note all that this code can change, and put it back afterwards.

Python's profile hook reports each function as it starts. What the function names is recorded at
that moment, which is before it can have changed any of it.
"""

import ctypes
import functools
import gc
import os
import queue
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import nn

from ..devices import device_at
from ..introspect.objects import UNSET, assign, attributes_of, is_framework, is_plumbing, value_at
from ..introspect.reachable import codes_in, names_in
from ..introspect.user_code import is_ours, users_line
from ..torch_compat.compiler import never_a_compiled_frame
from ..torch_compat.modes import Unobserved
from ..torch_compat.tensors import FakeTensor
from .iterators import ReadAhead, is_opaque_iterator, position_of
from .records import CachedResults, Entries, Record, Unrestorable, record_of
from .rng import RngState, has_other_threads
from .threads import ADDS, CHANGES, OtherThreads, restore_own, shared_write, undo_call
from .walk import Walk

# What an import or a compilation does is done once, and has to stay.
_FOR_GOOD = {
    ("importlib._bootstrap", "_find_and_load_unlocked"),
    ("_frozen_importlib", "_find_and_load_unlocked"),
    ("torch._dynamo.convert_frame", "_compile"),
    ("torch._dynamo.backends.common", "_wrapped_bw_compiler"),
    ("torch._inductor.compile_fx", "compile_fx_inner"),
}
_HANDS_OVER = {("concurrent.futures.thread", "submit"), ("threading", "start")}


class Exposed(BaseException):
    """The step is about to put a value where another thread looks. Its own code cannot catch it."""


def _itself(thing: Any) -> Any:
    return thing


class Journal(Walk):
    def __init__(self, swap: Callable[[Any], Any] = _itself) -> None:
        """`swap` gives what is to be in an object's places meanwhile."""
        super().__init__()
        self.is_secret = False
        """What the step makes must not reach other threads."""
        self.has_read_entropy = self.has_changed = self._has_called_setattr = False
        self.failure: BaseException | None = None
        """What the hook has raised. The step may have caught it, and the hook is then off."""
        self._swap, self._undo = swap, ExitStack()
        self._records: dict[int, Record] = {}
        self._unrestorable: list[Unrestorable] = []
        self._iterators: dict[int, ReadAhead] = {}
        self.codes: dict[int, dict[str, Any]] = {}
        """The globals of each that has run, by its id."""
        self.is_waiting = False
        """For a call to return."""
        self._expected: set[types.CodeType] = set()
        """Of the functions that were found, and of those that the step defines."""
        self._stored: set[str] = set()
        self._assigned: set[str] = set()
        self._calls: list[tuple[Record, Any, Any]] = []
        self._call: tuple[Record, Any] | None = None
        self._for_good: tuple[types.FrameType | None, dict[int, Any]] | None = None

    @functools.cached_property
    def _others(self) -> OtherThreads | None:
        return OtherThreads() if has_other_threads() else None

    def is_shared(self, thing: Any) -> bool:
        return self._others is not None and self._others.reaches(thing)

    @contextmanager
    def watching(self, *roots: Any) -> Iterator["Journal"]:
        with self._undo:
            self._undo.callback(self._let_go)
            try:
                with unwatched():
                    self.add(*roots)
                with _hooked(self):
                    yield self
                if self.failure:
                    raise self.failure
            finally:
                with unwatched():
                    self._restore()

    # What is found

    def reached(self, holder: Any, key: Any, thing: Any) -> Any:
        kind = type(thing)
        if is_opaque_iterator(kind):
            if self.is_shared(thing):
                return None
            if not self._is_in_place(holder, key, thing):
                change = f"advances an iterator ({kind.__name__}) that is held out of reach"
                read = functools.partial(position_of, thing)
                self._keep(Unrestorable(thing, read, change))
            else:
                ahead = self.read_ahead(thing)
                self._put(holder, key, ahead, ahead.rewound)
            return None
        if (other := self._swap(thing)) is not thing:
            if type(other) is FakeTensor and self.is_shared(holder):
                return thing
            if self._is_in_place(holder, key, thing):
                self._put(holder, key, other, lambda: thing)
            return other
        if is_plumbing(kind):  # A wrapper of ours or the compiler's leads on to the user's code.
            return (attributes_of(thing) or {}).get("__wrapped__")
        if kind is np.random.Generator:
            self._waiting.append((None, None, thing.bit_generator.seed_seq))
        if kind is types.FunctionType:
            self._expected.add(thing.__code__)
            cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
            for name, cell in ((n, c) for n, c in cells if id(c) not in self.seen):
                self._enter(cell, name)
        return thing

    def visit(self, thing: Any, contents: dict[Any, Any] | list[Any] | None, owner: Any) -> None:
        if type(thing) is queue.SimpleQueue and self.is_shared(thing):
            return
        if record := record_of(thing, contents, owner):
            self._keep(record)

    def _keep(self, record: Record) -> None:
        is_new = self._records.setdefault(id(record.thing), record) is record
        # A large array would take too long to read before each op.
        if is_new and isinstance(record, Unrestorable) and not isinstance(record.thing, np.ndarray):
            self._unrestorable.append(record)

    def check_before(self, op: str) -> None:
        """Stop at the first op after a change that cannot be undone, which shows where it was."""
        for record in self._unrestorable:
            if record.differs(record.before, now := record.read()) and not self.is_shared(
                record.thing
            ):
                record.before = now
                record.restore(f" before {op} at {users_line()}")

    def read_ahead(self, iterator: Iterator[Any]) -> ReadAhead:
        if id(iterator) not in self._iterators:
            self._iterators[id(iterator)] = ReadAhead(iterator, self._take)
        return self._iterators[id(iterator)]

    def _is_in_place(self, holder: Any, key: Any, thing: Any) -> bool:
        record = self._records.get(id(holder))
        is_writable = isinstance(record, Entries) or (record and issubclass(type(holder), list))
        return bool(is_writable) and value_at(holder, key) is thing

    def _put(self, holder: Any, key: Any, other: Any, afterwards: Callable[[], Any]) -> None:
        assign(holder, key, other)
        self._records[id(holder)].before[key] = other

        def put_back() -> None:
            if value_at(holder, key) is other:
                assign(holder, key, afterwards())

        self._undo.callback(put_back)

    def _take(self, iterator: Iterator[Any]) -> tuple[Any, bool]:
        with unwatched(), Unobserved():
            rng, changed = RngState.now(host := device_at("cpu")).digest(), self._changed()
            item = next(iterator)
            return item, self._keep_changes_since(changed) or rng != RngState.now(host).digest()

    def cached_results(self) -> list[Any]:
        caches = (record for record in self._records.values() if isinstance(record, CachedResults))
        return [result for cache in caches for result in cache.results()]

    # What runs

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._for_good:
            if event == "return" and self._for_good[0] is frame:
                (_, changed), self._for_good = self._for_good, None
                self._keep_changes_since(changed)
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call" and not is_ours(frame.f_code):
            self._on_builtin(argument)
        elif self._call and event in ("c_return", "c_exception"):
            self._calls.append((*self._call, self._call[0].read()))
            self._call = None
        self.is_waiting = bool(self._for_good or self._call)

    def _on_call(self, frame: types.FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if (namespace.get("__name__"), code.co_name) in _FOR_GOOD:
            self._for_good = frame, self._changed()
        elif (namespace.get("__name__"), code.co_name) in _HANDS_OVER and frame.f_back:
            self._expect_elsewhere(frame.f_back)
        elif self.codes.get(id(code)) is not namespace:
            self.codes[id(code)], self.seen[id(code)] = namespace, code
            if not is_ours(code):
                owner = code.co_qualname.split(".")[-2:][0]
                self.add_code(code, namespace)
                self.add_names(owner)
                self._stored |= names_in(code).stored
                if not is_framework(namespace):
                    self._assigned |= names_in(code).assigned
                    self._add_if_called_from_c(frame)
                    self._check_secrecy(code, owner)
                    if "environ" in code.co_names:
                        self.visit(os.environ, None, None)

    def _add_if_called_from_c(self, frame: types.FrameType) -> None:
        """Only torch's C++ may hold a kernel or a hook, and then no name has led to it."""
        code, caller = frame.f_code, frame.f_back
        is_unknown = code not in self._expected
        self._expected.update(codes_in(code))
        if is_unknown and code.co_freevars:
            self.add(*(t for t in gc.get_referrers(code) if type(t) is types.FunctionType))
        if caller and code.co_varnames[:1] == ("self",):
            namespace = caller.f_globals.get("__name__", "")
            if namespace == __package__ or namespace.startswith(("torch._ops", "torch._library")):
                self.add(frame.f_locals.get("self"))

    def _expect_elsewhere(self, caller: types.FrameType) -> None:
        """The hook does not see a job in another thread. It is among the functions named here."""
        used, things = names_in(caller.f_code).used, list(self.seen.values())
        named = (t for t in things if type(t) is types.FunctionType and t.__name__ in used)
        jobs = [(caller.f_code, caller.f_globals), *((f.__code__, f.__globals__) for f in named)]
        for code, namespace in (
            (inner, namespace) for outer, namespace in jobs for inner in codes_in(outer)
        ):
            self.add_code(code, namespace)
            self._stored |= names_in(code).stored

    def _on_builtin(self, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        self.has_read_entropy |= function is os.urandom
        self._has_called_setattr |= function is setattr
        if name not in CHANGES or (name == "get" and isinstance(owner, dict)):
            return
        if id(owner) in self._unnamed:
            self.add_names(id(owner))
        if id(owner) in self.seen and self.is_shared(owner):
            if type(owner) is queue.SimpleQueue:
                raise shared_write("uses a SimpleQueue that another thread uses too")
            if self.is_secret and name in ADDS:
                raise Exposed(f"another thread may read what the step gives to {name}()")
            if record := self._records.get(id(owner)):
                self._call = record, record.read()

    def _check_secrecy(self, code: types.CodeType, owner: str) -> None:
        assigned = names_in(code).assigned
        others = self._others if self.is_secret and assigned else None
        if not (others and (read := assigned & others.read)):
            return
        for record in self._records.values():
            if not (isinstance(record, Entries) and self.is_shared(record.thing)):
                continue
            kind = type(record.owner)
            if code.co_varnames[:1] == ("self",) and record.owner is not None:
                is_target = any(base.__name__ == owner for base in kind.__mro__)
            elif kind is str:  # A cell.
                is_target = record.owner in read
            else:
                held = (record.before[name] for name in read if name in record.before)
                is_target = issubclass(kind, nn.Module) or not all(map(callable, held))
            if is_target:
                raise Exposed(f"another thread may read `{min(read, key=str)}`, which is assigned")

    # Putting it back

    def _changed(self) -> dict[int, Any]:
        """The present contents of each record that has changed."""
        now = ((key, record, record.read()) for key, record in self._records.items())
        return {key: own for key, record, own in now if record.differs(record.before, own)}

    def _keep_changes_since(self, earlier: dict[int, Any]) -> bool:
        """Returns whether this thread made any."""
        is_changed = False
        for key, now in self._changed().items():
            record = self._records[key]
            then = earlier.get(key, record.before)
            if not record.differs(then, now):
                continue
            is_changed |= not (self.is_shared(record.thing) or isinstance(record, CachedResults))
            if isinstance(record, Entries):
                record.before.update((k, now.get(k, UNSET)) for k in record.changed_keys(then, now))
                record.before = {k: v for k, v in record.before.items() if v is not UNSET}
            elif key not in earlier:
                record.before = now
        return is_changed

    def _let_go(self) -> None:
        """It is part of a cycle, which must not keep the step's tensors alive."""
        for table in (
            self.seen,
            self._records,
            self._unnamed,
            self._iterators,
            self._calls,
            self.codes,
        ):
            table.clear()
        self._unrestorable.clear()
        vars(self).pop("_others", None)
        self._swap, self.failure = _itself, None

    def _restore(self) -> None:
        self.has_changed = any(ahead.is_advanced for ahead in self._iterators.values())
        self.has_changed |= bool(self._calls)
        with ExitStack() as undo:  # One that cannot be put back does not stop the others.
            for key in self._changed():
                undo.callback(self._restore_one, self._records[key])
            for call in self._calls:
                undo.callback(undo_call, *call)

    def _restore_one(self, record: Record) -> None:
        if isinstance(record, CachedResults):
            record.restore()
        elif self._others and self.is_shared(record.thing):
            ours = self._stored | (self.names if self._has_called_setattr else set())
            self.has_changed |= restore_own(record, self._assigned, ours, self._others.stored)
        else:
            self.has_changed = True
            record.restore()


_ACTIVE = threading.local()
_BUILTINS = {*CHANGES, "setattr", "urandom"}


@contextmanager
def _hooked(journal: Journal) -> Iterator[None]:
    journals: list[Journal] = vars(_ACTIVE).setdefault("journals", [])

    @never_a_compiled_frame
    def hook(frame: types.FrameType, event: str, argument: Any) -> Any:
        # It runs for each call and return, so most must end here. The newest journal knows least.
        last = journals[-1]
        if event == "call":
            if last.codes.get(id(frame.f_code)) is frame.f_globals:
                return None
        elif event == "c_call":
            if argument.__name__ not in _BUILTINS:
                return None
        elif not journal.is_waiting and not last.is_waiting:
            return None
        try:
            for each in journals:
                each.on_event(frame, event, argument)
        except BaseException as error:
            journal.failure = error
            raise
        return hook if last.is_waiting else None

    # A profiler that is on could not be put back. The trace hook shows all but builtin calls.
    is_free = sys.getprofile() is None
    install: Any = sys.setprofile if is_free else sys.settrace
    before = None if is_free else sys.gettrace()
    journals.append(journal)
    try:
        if len(journals) == 1:
            install(hook)
        yield
    finally:
        if len(journals) == 1:
            install(before)
        journals.pop()


_python = ctypes.pythonapi
_this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", _python))
_suspend, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", _python))
    for verb in ("Enter", "Leave")
)


class unwatched(ContextDecorator):
    """For work that runs none of the user's code. The hook would make it several times slower."""

    def __enter__(self) -> None:
        _suspend(_this_thread())

    def __exit__(self, *exception: object) -> None:
        _resume(_this_thread())
