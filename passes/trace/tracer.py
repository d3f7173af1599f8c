"""One run of the step under the observer."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cost_models.hardware import Hardware

from ..collector import collector_paused
from ..compiled.step import CompiledStep, hooks_around_compiled_calls
from ..devices import device_at, emulating
from ..introspect.grad_fns import context_of
from ..introspect.modules import compiled_modules, module_paths, named_modules, unwrapped
from ..introspect.saved_tensor_hooks import HookSwitch, rejects_hooks
from ..introspect.scopes import Scopes
from ..introspect.tensors import find_tensors, is_plain, storages_of, tensors_of_batch
from ..ir import Progress
from ..ir.graph import ModuleCall, Storage, Trace
from ..ir.names import module_of
from ..ir.transforms import Transform
from ..patches import Slot, replaced
from ..sandbox import Sandbox, sandbox
from ..sandbox.journal import unwatched
from ..sandbox.rng import RngState
from ..step.autocast import CachedCasts, outside_autocast
from ..step.checkpointing import their_checkpoints
from ..step.workload import Workload
from ..torch_compat.modules import parameters_of
from .autograd import BackwardWatch, TracedSaves, sum_gradients_in_place
from .calls import CallWatcher
from .cuda_kernels import cuda_kernels, cuda_kernels_registered
from .data_sizes import bound_data_sizes
from .ddp import replicas_emulated
from .executors import FakeExecutor, NeedsRealKernels, RealExecutor
from .forwards import TracedForwards
from .fsdp import Shards, gathered
from .lasting import (
    Gradient,
    lasting_inputs,
    note_cached,
    note_gradients,
    note_rebound_weights,
    note_retained,
)
from .layer_drop import CoinFlips
from .module_calls import module_calls
from .notes import notes_on
from .observer import Observer
from .updates import Updates, updates_marked
from .verify import SeenOp


class RejectsHooks(Exception):
    """Its argument is the path of a module that cannot run under saved-tensor hooks."""


class FinishedStep(NamedTuple):
    """What a transform's matcher is shown after backward."""

    model: nn.Module
    stand_in: Callable[[Tensor], Tensor]
    output: Any
    gradients: list[Gradient]
    backward: BackwardWatch
    shards: Mapping[Tensor, Storage]
    """Under FSDP, by their stand-ins."""


class _Step(NamedTuple):
    """As it stands before the loop's backward."""

    output: Any
    loss: Tensor | None
    """None if the call has differentiated it already."""
    originals: dict[Any, nn.Parameter]
    """The user's parameter for each stand-in."""
    weights: dict[Any, Storage]
    """What each plain one began with."""
    shards: Shards
    forwards: TracedForwards
    forward_end: int
    calls: list[ModuleCall]
    updates: Updates
    compiled: list[str]
    replaces_checkpointing: bool
    calls_backward: bool


class Tracer:
    def __init__(
        self,
        workload: Workload,
        executor: RealExecutor,
        progress: Progress,
        absent: Hardware | None,
        outcome: float,
        transforms: Mapping[Transform, Any],
    ) -> None:
        self._users = workload
        self._scopes = Scopes(module_paths(workload.model), workload.no_grad_apart)
        self._absent = absent
        planned = device_at(absent.device) if absent else executor.device
        self._observer = observer = Observer(executor, self._scopes, progress, planned)
        self._is_real = executor.has_real_weights
        self._saves, self._watch = TracedSaves(observer), BackwardWatch(observer)
        self._matchers = {t: t.matcher(observer, self._saves, v) for t, v in transforms.items()}
        has_data = not isinstance(executor, FakeExecutor)
        self._compiled = CompiledStep((_held, self._saves.unpack), True, has_data)
        observer.may_skip_kernels = workload.is_on_meta
        self._coin_flips = CoinFlips(observer, outcome)
        self._casts, self._has_read_entropy = CachedCasts(), False
        self._seen_ops: list[SeenOp] = []
        self._is_kept = True
        """Otherwise the run is only compared with an earlier one."""
        self.may_have_skipped = False
        """A draw was rigged, and some parameters were not reached."""

    @property
    def seen_ops(self) -> list[SeenOp] | None:
        """None if the step seeds itself from the system, so that no two runs are the same."""
        return None if self._has_read_entropy else self._seen_ops

    def run(self, unhooked: list[str], start: RngState) -> Trace:
        builder = self._observer.builder
        with self._in_a_sandbox(start) as box:
            with self._up_to_the_loss(box, unhooked) as step:
                backward_start, builder.phase = builder.op_index, "backward"
                self._casts.release()
                if step.loss is not None:
                    with outside_autocast():
                        backward = partial(Tensor.backward, retain_graph=self._users.retains_graph)
                        step.forwards.backward(backward, step.loss)
                step.shards.finish(step.forward_end)
            return self._finish(box, step, backward_start, unhooked)

    def run_forward(self, unhooked: list[str], start: RngState) -> None:
        """With the loss. Only `seen_ops` is of use afterwards."""
        self._is_kept, self._matchers = False, {}
        with self._in_a_sandbox(start) as box, self._up_to_the_loss(box, unhooked):
            pass

    @contextmanager
    def _in_a_sandbox(self, start: RngState) -> Iterator[Sandbox]:
        users, executor = self._users, self._observer.executor

        def stand_in(tensor: Tensor) -> Tensor:
            whole = gathered(tensor, users.parallelism, self._is_real)
            return users.cast(executor.stand_in(whole))

        with (
            _undisturbed(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(False),  # A trace's values are not the step's.
            torch.jit.optimized_execution(False),  # Or TorchScript would count this as a warm-up.
            self._casts,
            sandbox(users, stand_in, start) as box,
        ):
            self._observer.before_op = box.journal.check_before
            box.journal.is_secret = isinstance(executor, FakeExecutor) and not users.is_on_meta
            self._observer.compiled = self._compiled
            try:
                yield box
            finally:  # It leads back to the observer, and that cycle would keep the model alive.
                self._observer.compiled = None
        self._has_read_entropy = box.journal.has_read_entropy

    @unwatched()
    def _enter_tensors(self, box: Sandbox) -> list[Tensor]:
        """Returns the inputs."""
        workload, stand_ins, observer = box.workload, box.stand_ins, self._observer
        for name, parameter in workload.model.named_parameters():
            records = observer.builder.records_of([stand_ins.of(parameter)], "parameters", name)
            if records and is_plain(parameter):  # TorchScript is given the parameter itself.
                observer.builder.alias(parameter.untyped_storage(), records[0])
        for name, buffer in workload.model.named_buffers():
            observer.builder.records_of([stand_ins.of(buffer)], "buffers", name)
        given = tensors_of_batch((workload.args, workload.kwargs, workload.target))
        inputs = list(map(stand_ins.swapped, given))
        batch = [each.nbytes for each in observer.builder.records_of(inputs, "inputs", "input")]
        observer.builder.hold("inputs", batch * workload.waiting_batches)
        observer.builder.hold("inputs", filter(None, [workload.beside_bytes]))
        return inputs

    @contextmanager
    def _up_to_the_loss(self, box: Sandbox, unhooked: list[str]) -> Iterator[_Step]:
        workload, stand_ins, observer = box.workload, box.stand_ins, self._observer
        model, inputs = workload.model, self._enter_tensors(box)
        with unwatched():
            originals: dict[Any, nn.Parameter] = {stand_ins.of(p): p for p in model.parameters()}
            self._watch.leaves = [*(p for p in originals if p.requires_grad), *inputs]
            weights = {p: observer.builder.record_of(p) for p in originals if is_plain(p)}
            shards, compiled = Shards(workload, originals, observer), compiled_modules(model)
            theirs = list(their_checkpoints(model)) if workload.replaces_checkpointing else []
        # A model on `meta` cannot run its kernels, and is planned again when it does.
        eager = [(slot, plain) for _, slot, plain in compiled if workload.is_on_meta]
        paths = [] if eager else sorted({path for path, _, _ in compiled})
        if paths and isinstance(observer.executor, FakeExecutor):
            raise NeedsRealKernels
        hooks = HookSwitch(self._saves.pack, self._saves.unpack)
        handlers = [handler for each in self._matchers.values() if (handler := each.call_handler())]
        watcher = CallWatcher(observer, handlers, self._coin_flips)
        forwards = TracedForwards(observer, hooks, unhooked, watcher, self._watch)
        with (
            cuda_kernels_registered if self._absent else nullcontext(),
            self._compiled.following(),
            replaced(eager),
            self._compiled.replaced(
                [*theirs, *(hooks_around_compiled_calls(model) if paths else [])]
            ),
            replaced(_gathered_for_the_compiler(box, paths)),
            replicas_emulated(workload, observer, stand_ins),
            shards.emulated(),
            updates_marked(box, observer.builder) as updates,
            self._observing(watcher),
            stand_ins.swapping(),
            ExitStack() as following,
        ):
            if workload.is_a_function:
                following.enter_context(forwards.following_modules())
                following.enter_context(forwards.following_backward())
            with cuda_kernels(self._absent.capability) if self._absent else nullcontext():
                for matcher in self._matchers.values():
                    following.enter_context(matcher.around_forward(model))
                calls = following.enter_context(module_calls(observer)) if self._is_kept else []
                following.enter_context(self._following_scopes(model, forwards, hooks, unhooked))
                output = self._forward(workload)
                calls_backward, ends_here = bool(forwards.found), forwards.is_in_one
                forwards.end(output)
                if not workload.is_a_function:
                    following.close()
                forward_end, observer.builder.phase = observer.builder.op_index, "loss"
                with hooks.switched_on():
                    is_done = calls_backward and self._is_differentiated(output)
                    loss = None if is_done else workload.loss(output)
                if ends_here:
                    forwards.found[-1] = forwards.found[-1]._replace(
                        backward_start=observer.builder.op_index
                    )
            self._seen_ops = list(observer.seen_ops)
            yield _Step(
                output, loss, originals, weights, shards, forwards, forward_end, calls, updates,
                paths, bool(theirs), calls_backward,
            )  # fmt: skip
        observer.builder.stopped = True

    def _is_differentiated(self, output: Any) -> bool:
        trained = [tensor for tensor in find_tensors(output) if tensor.requires_grad]
        return not trained or self._watch.has_freed(trained)

    @unwatched()
    def _finish(self, box: Sandbox, step: _Step, backward_start: int, unhooked: list[str]) -> Trace:
        workload, stand_ins, observer = box.workload, box.stand_ins, self._observer
        originals, output, forward_end = step.originals, step.output, step.forward_end
        trainable = [parameter for parameter in originals if parameter.requires_grad]
        observer.builder.hold("buffers", stand_ins.rnn_dropout_bytes)
        accumulated, lasting = self._watch.accumulated, lasting_inputs(self._users, stand_ins)
        accumulates = workload.grad_accumulation
        leaves = self._watch.leaves
        gradients = note_gradients(observer.builder, accumulated, leaves, accumulates, lasting)
        cleared = (p for p in trainable if p.grad is None and id(p) in accumulated)
        resident = (p for p in cleared if id(originals[p]) in workload.resident_gradients)
        observer.builder.hold("gradients", (p.numel() * p.itemsize for p in resident))
        note_rebound_weights(observer.builder, originals, step.weights)
        note_retained(observer.builder)
        step.forwards.keep_what_they_share()
        note_cached(observer.builder, box.journal.cached_results())
        for node in self._watch.nodes:
            for record in observer.builder.records_of(find_tensors(context_of(node))):
                record.on_context = True
        sum_gradients_in_place(observer)
        shapes = {
            p: workload.parallelism.resident(p if workload.dtype else originals[p])
            for p in trainable
        }
        unreached = [p for p in trainable if id(p) not in accumulated and p.grad is None]
        self.may_have_skipped = bool(unreached and self._coin_flips.flips)
        branches = self._coin_flips.flips or (self._is_real and observer.value_readers)
        if not (branches or workload.parallelism.replicas):  # Another step or rank may reach them.
            absent = {p for p in unreached if id(originals[p]) not in workload.resident_gradients}
            shapes = {p: shape for p, shape in shapes.items() if p not in absent}
            unreached = [p for p in unreached if p not in absent]
        held = observer.builder.hold("gradients", (shapes[p].dense_bytes for p in unreached))
        for record, parameter in zip(held, unreached, strict=True):
            record.born = 0 if workload.grad_accumulation else backward_start
            record.made_by_step = True
            gradients += [Gradient(parameter, record, 0)] if is_plain(parameter) else []
        finished = FinishedStep(
            workload.model, stand_ins.of, output, gradients, self._watch, step.shards.records
        )
        matches = {transform: each.finish(finished) for transform, each in self._matchers.items()}
        self._coin_flips.keep_what_crosses_a_flip(forward_end)
        trace = Trace(
            graph=observer.builder.graph,
            matches=matches,
            forward_end=forward_end,
            backward_start=backward_start,
            forwards=step.forwards.found,
            trained={id(originals[p]): shape for p, shape in shapes.items()},
            updates=step.updates,
            unhooked=sorted(unhooked),
            intercepted=sorted(observer.intercepted),
            compiled=step.compiled,
            compiled_calls=0 if workload.is_on_meta else self._compiled.calls,
            compiled_graphs=self._compiled.graphs,
            notes=list(notes_on(observer, workload, None if step.loss is None else output)),
            graph_size=step.forwards.size,
            calls_backward=step.calls_backward,
            has_forward_in_backward=step.forwards.is_any_in_backward,
            calls=step.calls,
            wrapped=sorted(observer.wrapped),
            replaces_checkpointing=step.replaces_checkpointing,
            streams=len(observer.streams),
            sparse_rows={
                id(originals[p]): storages_of(p.grad)[0].nbytes() // (8 * p.grad.sparse_dim())
                for p in trainable
                if p.grad is not None and p.grad.is_sparse
            },
        )
        bound_data_sizes(trace, observer.integers_read_at)
        return trace

    @contextmanager
    def _observing(self, watcher: CallWatcher) -> Iterator[None]:
        observer = self._observer
        observer.push_under_others()
        try:
            with emulating(observer.planned if self._absent else None), watcher:
                yield
        finally:
            observer.pop_from_under_others()

    @contextmanager
    def _following_scopes(
        self, model: nn.Module, forwards: TracedForwards, hooks: HookSwitch, unhooked: list[str]
    ) -> Iterator[None]:
        try:
            with self._scopes.following(forwards.follow_scope, unwrapped(model)):
                forwards.follow_scope()
                yield
        except RuntimeError as error:
            innermost = module_of(self._scopes.innermost)
            if rejects_hooks(error) and forwards.is_in_one and innermost not in unhooked:
                raise RejectsHooks(innermost) from error
            raise
        finally:
            hooks.set(False)

    def _forward(self, workload: Workload) -> Any:
        are_counted = self._is_kept and self._observer.planned.kind.is_host
        states_before = _generator_states() if are_counted else 0
        with self._coin_flips.rigged(self._compiled):
            output = workload.forward()
        # The compiler collects, so their number may fall.
        if are_counted and (stashed := _generator_states() - states_before) > 0:
            # The user's checkpoints each stash one, and make two more while they replay.
            self._observer.builder.hold("buffers", [(stashed + 2) * torch.get_rng_state().numel()])
        return output


def _held(tensor: Tensor) -> Tensor:
    return tensor


@unwatched()
def _generator_states() -> int:
    """How many live. No op makes them, but with the collector off they are all still young."""
    shape = torch.get_rng_state().shape
    young = (thing for thing in gc.get_objects(0) if type(thing) is Tensor)
    return sum(t.dtype is torch.uint8 and not t.is_nested and t.shape == shape for t in young)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep the cycle collector from moving lifetimes, and fake tensors from logging tracebacks."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    silent, logger.disabled = logger.disabled, True
    try:
        with collector_paused:
            yield
    finally:
        logger.disabled = silent


def _gathered_for_the_compiler(box: Sandbox, compiled: list[str]) -> Iterator[tuple[Slot, Any]]:
    """It reads a module's weights past every mode, so they are put there, as FSDP itself does."""
    named = named_modules(box.workload.model) if compiled else {}
    for module in {inner for path in compiled for inner in named[path].modules()}:
        for name, parameter in (table := parameters_of(module)).items():
            if parameter is not None and box.workload.parallelism.unit_of(parameter):
                yield Slot(table, name, parameter), box.stand_ins.of(parameter)
