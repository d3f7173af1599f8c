"""Compiled code within one traced or planned step.

While that code runs, our function modes, module hooks and wrappers are out of the way. So the
compiler captures what it would without a plan, and finds its graphs again.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..introspect.modules import compiled_modules
from ..ir.errors import PlannerError
from ..patches import Patch, Slot, replaced
from ..torch_compat.autograd import active_hooks
from ..torch_compat.compiler import (
    break_graph,
    compiled_calls_inside,
    compiles_only_this,
    modes_off_while_compiling,
    never_a_compiled_frame,
    refuse_at_compile_time,
)
from ..torch_compat.inductor import Graph, graph_calls_replaced, saved_results
from ..torch_compat.modes import our_function_modes_off
from ..torch_compat.modules import GlobalHooks, is_compiled_in_place, no_warning_of_our_hooks
from .interpreter import Run, private_copy
from .program import NotUnderstood, parse
from .saves import Hooks, Saved, saved_behind
from .statements import Program

_OPAQUE = "opaque"
_ALIGNMENT = 16


class _Thread(threading.local):
    step: CompiledStep | None = None


_THREAD = _Thread()
_PROGRAMS: weakref.WeakKeyDictionary[Callable[..., Any], Program | None] = (
    weakref.WeakKeyDictionary()
)
"""By the function that Inductor generated."""


class CompiledStep:
    def __init__(self, hooks: Hooks | None, is_traced: bool = False, has_data: bool = True) -> None:
        """`hooks` save a tensor when none are on. Without any, graphs run as they are.

        Kernels need real tensors, so without data nothing is compiled.
        """
        self._hooks, self.is_traced, self._has_data, self.calls = hooks, is_traced, has_data, 0
        self.graphs: dict[str, bool] = {}
        """By its digest, whether each of Inductor's graphs has sizes among its inputs."""
        self._changes: list[tuple[Slot, Any]] = []
        """What is in each slot that we have changed, without us."""
        self.is_inside = False
        self._patches: ExitStack | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        outer, _THREAD.step = _THREAD.step, self
        try:
            with _entries if "torch._dynamo" in sys.modules else nullcontext():
                yield
        finally:
            _THREAD.step = outer

    @contextmanager
    def replaced(self, changes: Iterable[tuple[Slot, Callable[..., Any]]]) -> Iterator[None]:
        """As `patches.replaced`, but only for code that runs eagerly."""
        changes, known = list(changes), len(self._changes)
        self._changes += [(slot, slot.holder.get(slot.key)) for slot, _ in changes]
        try:
            with replaced(changes):
                yield
        finally:
            del self._changes[known:]

    @contextmanager
    def inside(self) -> Iterator[bool]:
        """Gives whether the code may be compiled."""
        if self.is_inside:
            yield self._has_data
            return
        if self._hooks and self._has_data and not self._patches:
            self._patches = ExitStack()  # It lasts as long as any token does.
            self._patches.enter_context(_graph_calls)
            weakref.finalize(self, self._patches.close).atexit = False
        self.calls, self.is_inside = self.calls + 1, True
        try:
            with ExitStack() as stack:
                if self._has_data:
                    stack.enter_context(our_function_modes_off())
                    stack.enter_context(GlobalHooks.lifted())
                    stack.enter_context(replaced(self._changes[::-1]))
                yield self._has_data
        finally:
            self.is_inside = False

    def run(self, graph: Graph, stock: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        """A forward, or in a trace also a backward without tokens."""
        on = active_hooks()
        if not self._hooks:
            return stock(inputs)
        if refusal := graph.refusal:
            raise PlannerError(refusal)
        # Another's hooks may run the graph again, and would then get it as it is.
        are_ours = not on or on[1] == self._hooks[1]
        program = _program_of(graph) if are_ours and not graph.is_backward else None
        if not graph.is_backward:
            digest = program.digest if program else _OPAQUE
            self.graphs[digest] = any(type(each) is int for each in inputs)
        if program is None:
            with graph.allocations_dispatched():
                return stock(inputs)
        hooks: Hooks = on or self._hooks

        def save(tensor: Tensor) -> Tensor:
            return Saved(tensor, hooks, self).token()

        return _interpreted(graph, program, inputs, save, self.is_traced)


def entering_compiled_code() -> AbstractContextManager[bool]:
    return _THREAD.step.inside() if _THREAD.step else nullcontext(True)


def leave_the_graph(identity: str) -> None:
    """For a planned callable that the compiler is inlining. `identity` is its `id`.

    If the compiler started from it, then a break changes nothing that is captured.
    """
    if not compiles_only_this(identity):
        refuse_at_compile_time(
            "A compiled function calls a planned model or function, and planning that part alone "
            "would change what is compiled. Put planner.within around the compiled function."
        )
    break_graph("A plan runs outside the graph. For fullgraph=True, compile first and then plan.")


@Patch
@contextmanager
def _entries() -> Iterator[None]:
    with (
        compiled_calls_inside(entering_compiled_code),
        no_warning_of_our_hooks(),
        modes_off_while_compiling(),
    ):
        yield


def _program_of(graph: Graph) -> Program | None:
    if (call := graph.call) is not None and call not in _PROGRAMS:
        saved = slice(0) if graph.is_backward or graph.is_inference else saved_results()
        try:
            _PROGRAMS[call] = (
                None if saved is None else parse(graph.source, saved, graph.is_backward)
            )
        except NotUnderstood:
            _PROGRAMS[call] = None
    return None if call is None else _PROGRAMS[call]


def _interpreted(
    graph: Graph,
    program: Program,
    inputs: list[Any],
    save: Callable[[Tensor], Tensor],
    is_traced: bool,
) -> list[Any]:
    written = []
    for position in (at for at in graph.aligned_inputs if inputs[at].storage_offset()):
        if (given := inputs[position]).storage_offset() * given.itemsize % _ALIGNMENT:
            inputs[position] = private_copy(given)
            written += [(given, inputs[position])] * (position in graph.mutated_inputs)
    results = Run(program, graph.namespace, save, is_traced)(inputs)
    for given, copy in written:
        given.copy_(copy)
    return results


@never_a_compiled_frame
def _call_graph(graph: Graph, stock: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    step = _THREAD.step
    if not (graph.is_backward and any(map(saved_behind, inputs))):
        is_ours = step and (step.is_inside or (step.is_traced and graph.is_backward))
        return step.run(graph, stock, inputs) if step and is_ours else stock(inputs)
    is_traced = bool(step and step.is_traced)
    if program := _program_of(graph):
        return _interpreted(graph, program, inputs, lambda tensor: tensor, is_traced)
    for position in range(len(inputs)):  # It may overwrite what the forward has saved.
        if saved := saved_behind(inputs[position]):
            inputs[position] = private_copy(saved.unpacked())
    del saved
    with graph.allocations_dispatched() if is_traced else nullcontext():
        return stock(inputs)


_graph_calls = Patch(lambda: graph_calls_replaced(_call_graph))


def hooks_around_compiled_calls(model: nn.Module) -> list[tuple[Slot, Callable[..., Any]]]:
    """A module that is compiled in place runs its hooks inside, where ours are lifted."""
    slots = {id(slot.holder): slot for path, slot, _ in compiled_modules(model) if path}
    modules = filter(is_compiled_in_place, model.modules()) if slots else ()
    own = ((module, slots.get(id(vars(module)))) for module in modules)
    return [(slot, partial(GlobalHooks.around, m, slot.function)) for m, slot in own if slot]
