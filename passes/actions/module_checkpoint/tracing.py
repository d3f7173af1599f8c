"""Trace a step with some modules checkpointed, and find out whether running them twice shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from cost_models.memory import CHECKSUM_BYTES

from ...introspect.ops import OPS
from ...ir.errors import IllegalTransform
from ...ir.graph import REBOUND, Op, ops_of
from ...ir.transforms import Matcher
from ...patches import replaced
from ...sandbox.journal import Journal
from ...sandbox.records import Entries
from ...sandbox.rng import RngState, rng_state_set
from ...step.checkpointing import repeats_a_tensor
from ...torch_compat.modules import buffers_of, is_sharded, parameters_of, wrapped_by
from .nodes import Regions, region_slots
from .stock import checkpoint

if TYPE_CHECKING:
    from ...trace.autograd import TracedSaves
    from ...trace.observer import Observer
    from ...trace.tracer import FinishedStep


class Traced(NamedTuple):
    regions: Regions
    drawing: list[str]
    """Those of them that draw random numbers."""


class TracedRegions(Matcher):
    def __init__(self, regions: Regions, observer: Observer, saves: TracedSaves) -> None:
        self._regions, self._observer, self._saves = regions, observer, saves
        self._op_indices: list[tuple[str, range]] = []
        self._illegal: dict[str, str] = {}
        self._as_called: list[tuple[str, Entries]] = []
        self._drawing: set[str] = set()
        observer.wrapped.update(regions)

    def finish(self, step: FinishedStep) -> Traced:
        return Traced(dict(self._regions), sorted(self._drawing))

    @contextmanager
    def around_forward(self, model: nn.Module) -> Iterator[None]:
        slots = region_slots(model, self._regions) if self._regions else {}
        with replaced(
            (slot, partial(self._run, path, module, slot.holder.get(slot.key, slot.function)))
            for path, (module, slot) in slots.items()
        ):
            try:
                yield
            except Exception:  # A side effect may well be its cause.
                self._refuse()
                raise
            while self._as_called:
                path, table = self._as_called.pop()
                if table.differs(table.before, table.read()):
                    self._illegal.setdefault(
                        path, "its weights or attributes change after its call"
                    )
        ops, observer = ops_of(self._observer.builder.graph) if slots else [], self._observer
        for path, op_indices in self._op_indices:
            own = ops[op_indices.start : op_indices.stop]
            if reason := next(
                filter(None, (_why_not_twice(op, op_indices, observer) for op in own)), None
            ):
                self._illegal[path] = reason
            if any(op.call and OPS[op.call.op].may_draw(op.call.args) for op in own):
                self._drawing.add(path)
            if not observer.planned.kind.is_host:  # The checksums that its second run is held to.
                observer.builder.hold("temporaries", [CHECKSUM_BYTES] * len(op_indices))
        self._refuse()

    def _refuse(self) -> None:
        if self._illegal:
            raise IllegalTransform(self._illegal)

    def _run(
        self,
        path: str,
        module: nn.Module,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not (torch.is_grad_enabled() and self._observer.builder.phase == "forward"):
            return function(*args, **kwargs)
        builder, saves = self._observer.builder, self._saves
        start, rng, root = builder.op_index, RngState.now(), (module, args, kwargs)
        if repeats_a_tensor(args, kwargs):
            function, args = partial(function, *args), ()
        journal, device = Journal(), self._observer.executor.device
        second: Any = nullcontext()
        if not device.kind.is_host:
            second = _Again(
                device.generator(), RngState.now(device).torch[device.generator().device]
            )
        host = torch.autograd.graph.saved_tensors_hooks(saves.pack_on_host, saves.unpack)
        with (
            self._observer.unrecorded("its module is checkpointed whole", intercepted=False),
            host if self._regions[path] else nullcontext(),
            saves.with_values(),
        ):
            output = checkpoint(
                partial(function, **kwargs),
                *args,
                use_reentrant=False,
                determinism_check="none",
                preserve_rng_state=device.kind.is_host,
                context_fn=lambda: (journal.watching(root), second),
            )
        self._op_indices.append((path, range(start, builder.op_index)))
        if journal.has_changed or RngState.now().digest() != rng.digest():
            self._illegal[path] = (
                "it changes a Python object, such as a cache (use_cache=False?) or a generator"
            )
        tables = [t for m in module.modules() for t in (vars(m), parameters_of(m), buffers_of(m))]
        self._as_called += [(path, Entries(table, dict(table), None)) for table in tables]
        if any(is_sharded(m) or wrapped_by(m) for m in module.modules() if m is not module):
            self._illegal[path] = "a part of it is sharded or wrapped"
        return output


class _Again:
    """For each second run. Stock `checkpoint` would rewind a GPU's generator with `set_state`."""

    def __init__(self, generator: torch.Generator, start: Tensor) -> None:
        self._generator, self._start, self._undo = generator, start, ExitStack()

    def __enter__(self) -> None:
        self._undo.enter_context(rng_state_set(self._generator, self._start))

    def __exit__(self, *exception: object) -> None:
        self._undo.close()


def _why_not_twice(op: Op, op_indices: range, observer: Observer) -> str | None:
    if any(not storage.made_by_step or storage.born < op_indices.start for storage in op.writes):
        return "it writes to a buffer or to its input"
    if any(storage.rebound is not None for storage in op.reads):
        return REBOUND
    if op.side_stream:
        return "it runs on another CUDA stream than the step's"
    if op.call is None:
        return None
    info = OPS[op.call.op]
    if info.is_collective or info.varies or info.has_effects:
        return info.refusal
    return observer.planned.why_not_replayed(info, op.call.args)
