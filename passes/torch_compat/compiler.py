"""What the planner needs of `torch.compile`."""

import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import CodeType, MethodType
from typing import Any, TypeVar

import torch

from ..ir import Result
from ..ir.errors import PlannerError
from ..patches import attribute_set
from . import Private, needs, unsupported

Function = TypeVar("Function", bound=Callable[..., Any])

_FEATURE = "torch.compile"
_IS_EARLY = torch.__version__ < "2.13"
_frames = Private("torch._C._dynamo.eval_frame")
_MODES = Private("torch.utils._python_dispatch", _FEATURE)
# In eager code, these compile a function of their own.
_USE_IT = ("torch._higher_order_ops", "torch.nn.attention")
_lacks: list[str] = []
"""What this torch lacks. It is an error only once compiled code is found."""


@functools.cache
def _mark(code: CodeType, for_callees: str) -> None:
    """This runs at import, so a failure waits until the compiler is really used."""
    try:
        with needs(_FEATURE):
            frames: Any = torch._C._dynamo.eval_frame
            actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, for_callees)
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*actions))
    except PlannerError as error:
        _lacks.append(str(error))


def check_compiler_is_supported() -> None:
    if _lacks:
        raise PlannerError(_lacks[0])


def never_a_compiled_frame(function: Function) -> Function:
    """Nor is what it calls. The compiler may still inline it into a frame that it compiles."""
    _mark(function.__code__, "SKIP")
    return function


def passed_over(function: Function) -> Function:
    """The compiler leaves its frame alone, but not what it calls."""
    _mark(function.__code__, "DEFAULT")
    return function


_compiler_is_on: Callable[[], object] = _frames.get_eval_frame_callback
"""Whether frames that start now are offered to the compiler."""


@passed_over
def is_under_the_compiler() -> bool:
    return torch.compiler.is_compiling() or bool(_compiler_is_on())


@contextmanager
def modes_off_while_compiling() -> Iterator[None]:
    """The compiler sees to that itself, except inside DDP's forward."""
    with needs(_FEATURE):
        from torch._dynamo import callback_handler as handler

    with ExitStack() as undo, ExitStack() as modes:
        start = handler.register_start_callback(
            lambda _: modes.enter_context(_MODES._disable_current_modes())
        )
        undo.callback(handler.remove_start_callback, start)
        end = handler.register_end_callback(lambda _: modes.close())
        undo.callback(handler.remove_end_callback, end)
        yield


@contextmanager
def compiled_calls_inside(context: Callable[[], AbstractContextManager[bool]]) -> Iterator[None]:
    """Enter it around each outermost call of something that the user has compiled.

    If it gives False, the call runs eagerly.
    """
    import torch._dynamo.eval_frame as wrapper

    thread, name = threading.local(), "_maybe_set_eval_frame"
    switch: Any = getattr(wrapper, name, None)
    if switch is None:
        _lacks.append(str(unsupported(_FEATURE, f"it has no {wrapper.__name__}.{name}")))

    @never_a_compiled_frame
    def switched(callback: Any) -> Any:
        """The compiler's wrapper calls this once before the function, and once after."""
        frame: Any = sys._getframe(1)
        if vars(thread).get("frame") == id(frame):
            del thread.frame
            thread.stack.close()
        elif callback is not None and not vars(thread).get("frame"):
            caller = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
            if frame.f_code.co_name == "compile_wrapper" and not caller.startswith(_USE_IT):
                thread.frame, thread.stack = id(frame), ExitStack()
                callback = callback if thread.stack.enter_context(context()) else None
        return switch(callback)

    with nullcontext() if _lacks else attribute_set(wrapper, name, switched):
        yield


class Compilations:
    """What the compiler adds to its caches during a trace."""

    def __init__(self) -> None:
        self._added: dict[CodeType, list[Any]] = {}
        self._sizes: Any = None

    def __bool__(self) -> bool:
        return bool(self._added)

    @contextmanager
    def noting(self) -> Iterator[None]:
        before, self._sizes = _cache_entries(), copy.deepcopy(_sizes_seen())
        try:
            yield
        finally:
            for code, entries in _cache_entries().items():
                if added := [each for each in entries if each not in before.get(code, ())]:
                    self._added[code] = added if before.get(code) else []

    @needs(_FEATURE)
    def undo(self) -> None:
        """For a shape that training does not begin with. It would change which graphs run later."""
        while self._added:
            code, added = self._added.popitem()
            torch._dynamo.pgo._CODE_STATE = self._sizes
            for guards in added:
                deleted = torch._dynamo.guards.DeletedGuardManagerWrapper("it was for planning")
                if guards.cache_entry is not None:
                    guards.extra_state.invalidate(guards.cache_entry, deleted)
            if not added:
                _frames.reset_code(code)


def _sizes_seen() -> Any:
    return getattr(sys.modules.get("torch._dynamo.pgo"), "_CODE_STATE", None)


def _cache_entries() -> dict[CodeType, list[Any]]:
    """The guards of each."""
    seen = getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None)
    codes = filter(None, (reference() for reference in getattr(seen, "seen", ())))
    return {c: [e.guard_manager for e in _frames._debug_get_cache_entry_list(c)] for c in codes}


def at_compile_time(function: Function) -> Function:
    """The compiler calls it once, for real. Its own decorator for that takes seconds to import."""
    vars(function)["_dynamo_marked_constant"] = True
    return never_a_compiled_frame(function)


def is_being_compiled() -> bool:
    """In any stage. AOTAutograd, for one, calls `autograd.grad` on fake tensors."""
    guards = sys.modules.get("torch._guards")
    return bool(guards and guards.TracingContext.try_get())


def is_exporting() -> bool:
    """In early releases the public function is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag if _IS_EARLY else torch.compiler.is_exporting()


@at_compile_time
def compiles_only_this(name: str) -> bool:
    """While a frame is traced: whether it is the compiler's own, around one module or callable."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    root = InstructionTranslator.current_tx()
    own = root.f_locals.get("fn") if root.f_code.co_filename.endswith("external_utils.py") else None
    own = getattr(own, "__self__", own)
    return name in (str(id(own)), str(id(getattr(own, "__dict__", {}).get("forward"))))


@at_compile_time
def refuse_at_compile_time(message: str) -> None:
    raise PlannerError(message)


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


Compiled = Callable[..., Any]
"""Calls the function that it is given first, under the compiler that was on."""


@passed_over
def outside_the_compiler(
    work: Callable[..., Result], context: Callable[[], AbstractContextManager[bool]], *args: Any
) -> Result:
    """Run `work(compiled, *args)` eagerly. `compiled` goes back to compiling, inside `context`."""
    compiler = _frames.set_eval_frame(None)
    try:
        return work(partial(_compiled, compiler, context, _is_the_root(sys._getframe(2))), *args)
    finally:
        _frames.set_eval_frame(compiler)


def _is_the_root(frame: Any) -> bool:
    """Whether the compiler would start from it, even if its code is torch's own."""
    names: list[str] = []
    while frame and frame.f_code.co_name in ("_call_impl", "_wrapped_call_impl", "inner"):
        names, frame = [*names, frame.f_code.co_name], frame.f_back
    may_start = names != ["_call_impl"] or starts_in_torchs_own_layers()
    return may_start and frame is not None and frame.f_code.co_name == "compile_wrapper"


@needs(_FEATURE)
def starts_in_torchs_own_layers() -> bool:
    """For a module that is compiled in place. It does from torch 2.14 on."""
    return hasattr(torch._dynamo.eval_frame.OptimizedModule, "_should_wrap_module_call_impl")


@passed_over
def _compiled(
    compiler: Any,
    context: Callable[[], AbstractContextManager[bool]],
    is_the_root: bool,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from torch._dynamo import external_utils, trace_rules

    if is_the_root and isinstance(function, MethodType) and trace_rules.check(function):
        function = external_utils.wrap_inline(function)
    with context() as may_compile:
        _frames.set_eval_frame(compiler if may_compile else None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(None)


def count_compiled(autograd_nodes: Iterable[Any]) -> int:
    return sum(type(node).__name__ == "CompiledFunctionBackward" for node in autograd_nodes)
