"""The dispatch mode that runs each op of a traced step, and adds it to the graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cost_models.call import Call, TensorSpec
from cost_models.op_facts import CUDNN_RNNS, SPARSE_COPIES

from ..compiled.step import CompiledStep
from ..devices.base import Device
from ..introspect.checksums import checksum_of_elements
from ..introspect.ops import OPS, OpInfo
from ..introspect.scopes import Scopes
from ..introspect.tensors import all_storages, described, is_bare, is_plain, storages_of, tensors_in
from ..introspect.user_code import users_line
from ..ir import Progress, no_progress
from ..ir.errors import PlannerError
from ..ir.graph import NEVER, Kind, Op, Storage
from ..ir.names import is_passive, module_of, node_name
from ..probe import run_and_measure
from ..sandbox.journal import unwatched
from ..torch_compat.autograd import next_sequence_number
from ..torch_compat.modes import DispatchMode, without_function_modes
from ..torch_compat.tensors import FakeTensor, base_of, handles_dispatch
from .executors import FakeExecutor, NeedsRealData, NeedsRealKernels, RealExecutor
from .graph_builder import GraphBuilder
from .legality import Legality
from .verify import SeenOp

MAX_OPS = 400_000
_DEVICE = torch.ops.prim.device.default


class Observer(DispatchMode):
    def __init__(
        self,
        executor: RealExecutor,
        scopes: Scopes,
        progress: Progress = no_progress,
        planned: Device | None = None,
    ) -> None:
        super().__init__()
        self.executor, self.scopes, self._progress = executor, scopes, progress
        self.planned = planned or executor.device
        """The step may run on the CPU, and be planned for a GPU."""
        self.builder = GraphBuilder(executor.device, scopes)
        self.legality = Legality(self.builder, self.planned)
        self.save_count = 0
        """How many tensors autograd has saved."""
        self.is_under_another_mode = False
        """A dispatch mode of the user's may give autograd other results than an op's own."""
        self.has_only_dense_tensors = True
        self.between_nodes = False
        """Backward is outside any autograd node, so an `add` sums two gradients."""
        self.sums: list[tuple[int, Storage]] = []
        """Op index and first operand of each such sum that could have been made in place."""
        self.value_readers: dict[str, None] = {}
        self.integers_read_at = NEVER
        """The first op index after Python has read some from a tensor."""
        self.intercepted: set[str] = set()
        self.wrapped: set[str] = set()
        self._stream = executor.device.stream()
        self.streams: set[object] = {None}
        self.before_op: Callable[[str], None] = lambda name: None
        self.seen_ops: list[SeenOp] = []
        """The ops before backward, for as long as a second run must repeat them."""
        self._checksummed: set[Storage] = set()
        self._may_vary = self._has_diverged = False
        self._unrecorded: str | None = None
        self.compiled: CompiledStep | None = None
        self.may_skip_kernels = False

    @contextmanager
    def unrecorded(self, reason: str, intercepted: bool = True) -> Iterator[None]:
        """The runtime will not see these ops, so they get no names and are never replayed."""
        if intercepted and self.builder.phase == "forward":
            self.intercepted.add(module_of(self.scopes.current))
        outer, self._unrecorded = self._unrecorded, reason
        try:
            yield
        finally:
            self._unrecorded = outer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE and type(args[0]) is FakeTensor:  # Most calls are this one.
            return args[0].device
        with unwatched():
            if any(map(handles_dispatch, types)):
                return NotImplemented  # The subclass runs, and its ops on plain tensors come here.
            info, kwargs = OPS[op], kwargs or {}
            if not info.is_foreign:
                return self._dispatch(op, info, args, kwargs)
        return self._dispatch(op, info, args, kwargs)  # A custom op runs Python.

    def _dispatch(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.is_view and not (info.name in SPARSE_COPIES and args[0].is_sparse):
            return self.executor.view(op, info, args, kwargs)
        with without_function_modes():
            return self._observe(op, info, args, kwargs)

    def _observe(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        builder = self.builder
        self._progress("Tracing", builder.op_index, 0)
        self.before_op(info.name)
        self._refuse_if_too_long()
        given, written = tensors_in((*args, *kwargs.values())), info.written_tensors(args, kwargs)
        reads = builder.records_of(given)
        record = Op(None, self.scopes.current, builder.records_of(written))
        record.is_compiled = bool(self.compiled and self.compiled.is_inside)
        if (
            record.is_compiled
            and isinstance(self.executor, FakeExecutor)
            and not self.may_skip_kernels
        ):
            raise NeedsRealKernels
        self.streams.add(stream := self.executor.device.stream())
        record.side_stream = stream != self._stream
        self.legality.look_for_raw_writes(given)
        self._back_up(written)
        is_set = info.name == "set_" and not isinstance(args[0], FakeTensor)
        if is_set and not any(storage.made_by_step for storage in record.writes):
            self.executor.back_up_view(args[0])
        sources = () if builder.phase == "backward" else tuple(self._sources(args))
        arguments = described(args), described(tuple(kwargs.items()))
        is_dense = all(tensor.layout is torch.strided and not tensor.is_nested for tensor in given)
        if is_dense and all(map(is_bare, given)):  # Now, since `set_` gives one another storage.
            positions = [reads.index(builder.record_of(tensor)) for tensor in given]
            offsets = (int(tensor.storage_offset()) for tensor in given)
            record.operands = tuple(zip(positions, offsets, strict=True))
        taken = 0
        try:
            self.has_only_dense_tensors &= is_dense
            run = partial(self.executor.run, op, info, args, kwargs)
            if info.name in CUDNN_RNNS and self._are_real(given):
                result, taken = run_and_measure(run, self.executor.device)
            elif is_dense or info.is_random or not self._are_real(given):
                result = run()
            else:
                result, taken = run_and_measure(partial(op, *args, **kwargs), self.executor.device)
        except RuntimeError as error:
            if info.reads_values and isinstance(self.executor, FakeExecutor):
                raise NeedsRealData(f"{info.name} depends on the data") from error
            raise
        results = tensors_in([result])
        if is_dense:
            outputs = tuple(filter(None, map(described, results)))
            record.call = Call(op, info.name, *arguments, outputs)
        record.makes = tuple(self._new_storages(info, results))
        record.scratch_bytes = max(0, taken - sum(storage.nbytes for storage in record.makes))
        if not is_dense:  # Writing to a sparse tensor gives it new storages.
            record.makes += tuple(self._new_storages(info, written))
        for tensor in filter(builder.is_counted, written):  # `out=` may have grown it.
            for storage, known in zip(
                storages_of(tensor), builder.records_of([tensor]), strict=False
            ):
                known.nbytes = max(known.nbytes, storage.nbytes())
        builder.append(op, record, reads)
        if not (record.is_backward or self.is_under_another_mode):
            record.sequence_number = next_sequence_number() - 1
        if not record.is_backward:
            record.line = users_line()
            self._note_op(SeenOp(info.name, record.line, record.call, sources), info, args)
        if builder.phase == "forward":
            self.legality.judge(record, info, args, (given, results, written), self._unrecorded)
            if info.reads_values and (info.name != "index" or _indexes_by_mask(record)):
                self.value_readers[record.scope] = None
            if info.name == "_local_scalar_dense":
                self._note_integers(args[0])
        elif self.between_nodes and info.name == "add" and _can_take_a_sum(args, results[0]):
            self.sums.append((record.op_index, reads[0]))
        return result

    def _are_real(self, tensors: list[Tensor]) -> bool:
        return self.executor.has_real_weights and all(map(self.executor.has_values, tensors))

    def _refuse_if_too_long(self) -> None:
        """Backward will unpack each saved tensor and use it, so a long step shows early."""
        to_come = 0 if self.builder.phase == "backward" else 2 * self.save_count
        if self.builder.op_index + to_come >= MAX_OPS:
            raise PlannerError(
                f"The step has more than {MAX_OPS:,} ops, too many to plan. This is usually a "
                "Python loop over the sequence: use the model's fused kernel, or a shorter sample."
            )

    def _sources(self, args: Any) -> Iterator[int]:
        """An `out=` is no source: compiled code allocates it unseen, and leaves it unwritten."""
        for tensor in filter(is_plain, tensors_in(args)):
            record = self.builder.record_of(tensor)
            if not (
                record.made_by_step or record.kind == "parameters" or record in self._checksummed
            ):
                self._checksummed.add(record)
                if self.executor.has_values(tensor):
                    yield int(checksum_of_elements(tensor))

    def _note_op(self, seen_op: SeenOp, info: OpInfo, args: Any) -> None:
        """Once Python has read what a kernel may give other bits for, two runs may differ."""
        self._may_vary |= info.varies or info.is_collective
        self._may_vary |= bool(self.executor.device.why_not_replayed(info, args))
        self._has_diverged |= self._may_vary and info.reads_values
        if not self._has_diverged:
            self.seen_ops.append(seen_op)

    def _new_storages(self, info: OpInfo, results: list[Tensor]) -> Iterator[Storage]:
        builder = self.builder
        is_named = builder.phase == "forward" and info.allocates and not self._unrecorded
        is_named = is_named and not is_passive(self.scopes.current)
        key = self.scopes.name_op(info.label) if is_named else ""
        kind: Kind = "temporaries" if builder.phase == "backward" else "activations"
        for position, tensor in enumerate(results):
            name = node_name(self.scopes.current, key, position) if key and is_plain(tensor) else ""
            for storage in storages_of(tensor):
                if not builder.known(storage):
                    record = Storage(0, kind, builder.op_index, name=name, made_by_step=True)
                    yield builder.add(storage, tensor, record)

    def on_read(self, tensor: Tensor, how: str) -> None:
        if not self.executor.has_values(tensor):
            raise NeedsRealData(f"the step calls {how}() on a computed tensor")
        self.value_readers[self.scopes.current] = None
        self._has_diverged |= self._may_vary
        self._note_integers(tensor)

    def _note_integers(self, read: Tensor) -> None:
        if not (read.is_floating_point() or read.is_complex() or read.dtype is torch.bool):
            self.integers_read_at = min(self.integers_read_at, self.builder.op_index)

    def on_conversion(self, converted: Tensor) -> None:
        """`Module.to` would put a new parameter in the place of a fake one."""
        if not self.executor.has_real_weights or isinstance(converted, FakeTensor):
            raise NeedsRealData("the step converts a module's weights")

    def on_exposed(self, tensor: Tensor, how: str) -> None:
        if not self._are_real([tensor]):
            raise NeedsRealData(f"the step calls {how}(), and may write through it")
        self._has_diverged |= self._may_vary
        self._note_integers(tensor)
        self._back_up([tensor])
        for record in self.builder.records_of([tensor]):
            record.is_exposed = True
        if self.builder.phase == "forward":
            self.legality.exposed(tensor)

    def _back_up(self, tensors: list[Tensor]) -> None:
        for storage in all_storages(tensors):
            if not ((known := self.builder.known(storage)) and known.made_by_step):
                self.executor.back_up(storage)


def _can_take_a_sum(args: Any, result: Tensor) -> bool:
    first = args[0]
    if not (is_plain(first) and is_plain(result)) or base_of(first) is not first:
        return False
    return TensorSpec.of(first).is_dense and first.nbytes == result.nbytes


def _indexes_by_mask(record: Op) -> bool:
    return record.call is not None and any(s.dtype is torch.bool for s in record.call.inputs[1:])
