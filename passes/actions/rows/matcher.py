"""Note what the analysis needs to know of a traced step, beyond its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from ...introspect.modules import on_module_calls
from ...introspect.tensors import find_tensors, is_plain
from ...ir.graph import Storage, ops_of
from ...ir.names import node_name
from ...ir.transforms import CallHandler, Matcher
from ...torch_compat.autograd import active_pack_hook, in_a_custom_forward, next_sequence_number
from ...torch_compat.modes import has_dispatch_mode, without_function_modes
from .calls import has_rows
from .nodes import CROSS_ENTROPY, is_cross_entropy

if TYPE_CHECKING:
    from ...trace.autograd import NodeRun, TracedSaves
    from ...trace.observer import Observer
    from ...trace.tracer import FinishedStep


class RowsCall(NamedTuple):
    """A call of a module whose first argument has rows, with or without gradients."""

    path: str
    op_indices: range
    first_node: int
    input: Storage
    shape: tuple[int, ...]
    outputs: tuple[Storage, ...]


@dataclass
class Found:
    calls: list[RowsCall] = field(default_factory=list)
    """In the order of their ends."""
    functions: list[tuple[int, int]] = field(default_factory=list)
    """The first op index and the first autograd node of each call of a torch function."""
    cross_entropies: dict[int, str] = field(default_factory=dict)
    """By op index, the name of the call that it is a part of."""
    hidden: set[int] = field(default_factory=set)
    """Ops that are never deferred: in compiled code, or under a user's mode or hooks."""
    in_custom_functions: set[int] = field(default_factory=set)
    runs: list[NodeRun] = field(default_factory=list)
    outputs: list[Storage] = field(default_factory=list)
    cache: dict[Any, Any] = field(default_factory=dict)
    """For what the analysis makes of it."""


class RowsMatcher(Matcher):
    def __init__(self, observer: Observer, saves: TracedSaves) -> None:
        self._observer, self._builder, self._found = observer, observer.builder, Found()
        self._our_hooks = None, saves.pack

    @contextmanager
    def around_forward(self, model: nn.Module) -> Iterator[None]:
        paths, builder = self._observer.scopes.paths, self._builder
        running: list[tuple[nn.Module, RowsCall]] = []

        def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
            with without_function_modes():
                is_ours = paths.get(id(module)) and builder.phase == "forward"
                if is_ours and args and has_rows(args[0]) and is_plain(args[0]):
                    start = range(builder.op_index, 0), next_sequence_number()
                    given = builder.record_of(args[0]), tuple(args[0].shape)
                    running.append((module, RowsCall(paths[id(module)], *start, *given, ())))

        def leave(module: nn.Module, output: Any) -> None:
            if running and running[-1][0] is module:
                call = running.pop()[1]
                if builder.backward_op <= (start := call.op_indices.start):
                    own = range(start, builder.op_index)
                    self._found.calls.append(
                        call._replace(op_indices=own, outputs=self._storages_of(output))
                    )

        with on_module_calls(enter, leave):
            yield

    def _storages_of(self, output: Any) -> tuple[Storage, ...]:
        with without_function_modes():
            plain = filter(is_plain, find_tensors(output))
            return tuple(filter(None, (self._builder.known(t.untyped_storage()) for t in plain)))

    def call_handler(self) -> CallHandler:
        return self._on_call

    def _on_call(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        builder, found, is_a_loss = self._builder, self._found, is_cross_entropy(func)
        start, first_node = builder.op_index, next_sequence_number()
        with self._observer.unrecorded(_IN_A_LOSS) if is_a_loss else nullcontext():
            result = run()
        if (own := range(start, builder.op_index)) and builder.backward_op <= start:
            found.functions.append((start, first_node))
            if has_dispatch_mode() > 1 or active_pack_hook() not in self._our_hooks:
                found.hidden.update(own)
            if in_a_custom_forward():
                found.in_custom_functions.update(own)
            if is_a_loss:
                scopes = self._observer.scopes
                name = node_name(scopes.current, scopes.name_op(CROSS_ENTROPY))
                found.cross_entropies |= dict.fromkeys(own, name)
        return result

    def finish(self, step: FinishedStep) -> Found:
        self._found.runs = sorted(step.backward.runs, key=lambda run: run.start)
        self._found.hidden.update(
            op.op_index for op in ops_of(self._builder.graph) if op.is_compiled
        )
        self._found.outputs = list(self._storages_of(step.output))
        return self._found


_IN_A_LOSS = "it is part of a cross-entropy"
