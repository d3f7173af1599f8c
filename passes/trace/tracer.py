"""One run of the step under the observer."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cost_models.hardware import Hardware

from ..ir import Progress
from ..ir.graph import Extent, Trace
from ..ir.names import module_of, node_name
from ..ir.states import GRADIENTS
from ..torch.autocast import outside_autocast
from ..torch.autograd import HookSwitch, autograd_nodes, rejects_hooks
from ..torch.checkpointing import their_checkpoints
from ..torch.compiler import count_compiled
from ..torch.devices import device_at, emulating
from ..torch.extent import extent_of
from ..torch.modes import without_function_modes
from ..torch.modules import blocks_of, compiled_modules, module_paths, replaced, unwrapped
from ..torch.sandbox import sandbox
from ..torch.saves import context_of
from ..torch.scopes import Scopes
from ..torch.tensors import find_tensors, is_plain, storages_of, tensors_of_batch
from ..torch.workload import Workload
from .autograd import BackwardWatch, TracedSaves, sum_gradients_in_place
from .calls import CallWatcher
from .cuda_kernels import cuda_kernels
from .data_sizes import bound_data_sizes
from .ddp import replicas_emulated
from .executors import FakeExecutor, RealExecutor
from .fsdp import Shards, gathered
from .layer_drop import RiggedDraws
from .losses import LossSites
from .notes import notes_on
from .observer import Observer
from .regions import TracedRegions, module_calls
from .states import note_gradients, note_states


class RejectsHooks(Exception):
    """Its argument is the path of a module that cannot run under saved-tensor hooks."""


class Tracer:
    def __init__(
        self,
        workload: Workload,
        executor: RealExecutor,
        progress: Progress,
        absent: Hardware | None,
        outcome: float,
    ) -> None:
        self._users = workload
        self._scopes = Scopes(module_paths(workload.model), workload.no_grad_apart)
        self._absent = absent
        planned = device_at(absent.device) if absent else executor.device
        self._observer = observer = Observer(executor, self._scopes, progress, planned)
        self._is_real = not isinstance(executor, FakeExecutor)
        self._losses, self._watch = LossSites(observer), BackwardWatch(observer)
        self._draws = RiggedDraws(observer, outcome)
        self.may_have_skipped = False
        """A draw was rigged, and some parameters were not reached."""

    def run(self, unhooked: list[str], is_counted: bool) -> Trace:
        self._observer.is_counted = is_counted
        users, executor = self._users, self._observer.executor
        parameters = list(users.model.parameters())

        def stand_in(tensor: Tensor) -> Tensor:
            whole = gathered(tensor, users.parallelism, self._is_real)
            return users.cast(executor.stand_in(whole))

        with (
            _undisturbed(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.jit.optimized_execution(False),  # Or TorchScript would count this as a warm-up.
            sandbox(users, stand_in) as workload,
        ):
            originals = dict(zip(workload.model.parameters(), parameters, strict=True))
            return self._trace(workload, originals, unhooked)

    def _trace(
        self, workload: Workload, originals: dict[nn.Parameter, nn.Parameter], unhooked: list[str]
    ) -> Trace:
        """`originals` has the user's parameter for each stand-in."""
        model, observer = workload.model, self._observer
        inputs = list(tensors_of_batch((workload.args, workload.kwargs, workload.target)))
        trainable = [parameter for parameter in originals if parameter.requires_grad]
        for name, parameter in model.named_parameters():
            observer.ledger.records_of([parameter], "parameters", name)
        for name, buffer in model.named_buffers():
            observer.ledger.records_of([buffer], "buffers", name)
        batch = [each.nbytes for each in observer.ledger.records_of(inputs, "inputs", "input")]
        observer.ledger.hold("inputs", batch * workload.waiting_batches)
        observer.ledger.hold("inputs", filter(None, [workload.beside_bytes]))

        shards, compiled = Shards(workload, originals, observer), compiled_modules(model)
        opaque = [path for path, _, _ in compiled if path and not workload.traces_eagerly]
        saves = TracedSaves(observer)
        hooks = HookSwitch(saves.pack, saves.unpack)
        regions = TracedRegions(workload.regions, observer, saves)
        theirs = list(their_checkpoints(model)) if workload.replaces_checkpointing else []
        with (
            replaced(theirs),
            replaced((slot, plain) for path, slot, plain in compiled if path not in opaque),
            replicas_emulated(workload, observer),
            shards.emulated(),
            self._observing(),
        ):
            with cuda_kernels(self._absent.capability) if self._absent else nullcontext():
                with regions.around_forward(model), module_calls(model, observer) as calls:
                    output = self._forward(workload, hooks, unhooked)
                forward_end, observer.ledger.phase = observer.ledger.tick, "loss"
                extent = self._extent(output)
                with hooks.switched_on():
                    loss = workload.loss(output)
            backward_start, observer.ledger.phase = observer.ledger.tick, "backward"
            with (
                outside_autocast(),
                self._watch.around(loss, [*trainable, *inputs]),
            ):
                loss.backward()
            shards.finish(forward_end)
        observer.ledger.stopped = True

        blocks = {p: block for block, members in blocks_of(model).items() for p in members}
        note_gradients(
            observer.ledger, self._watch.accumulated, [*trainable, *inputs], workload, blocks
        )
        note_states(observer.ledger, blocks, output)
        for node in self._watch.nodes:
            for record in observer.ledger.records_of(find_tensors(context_of(node))):
                record.on_context = True
        self._draws.keep_what_crosses_a_toss(forward_end)
        sum_gradients_in_place(observer)
        shapes = {
            p: workload.parallelism.resident(p if workload.dtype else originals[p])
            for p in trainable
        }
        unreached = [p for p in trainable if id(p) not in self._watch.accumulated]
        self.may_have_skipped = bool(unreached and self._draws.tosses)
        branches = self._draws.tosses or (self._is_real and observer.value_readers)
        if not (branches or workload.parallelism.replicas):  # Another step or rank may reach them.
            absent = {p for p in unreached if id(originals[p]) not in workload.resident_gradients}
            shapes = {p: shape for p, shape in shapes.items() if p not in absent}
            unreached = [p for p in unreached if p not in absent]
        held = observer.ledger.hold("gradients", (shapes[p].dense_bytes for p in unreached))
        for record, parameter in zip(held, unreached, strict=True):
            record.born = 0 if workload.grad_accumulation else backward_start
            record.made_by_step = True
            if is_plain(parameter) and parameter in blocks:
                record.state = node_name(blocks[parameter], GRADIENTS)
        trace = Trace(
            graph=observer.ledger.graph,
            losses=self._losses.finish(self._watch.nodes, self._watch.runs),
            forward_end=forward_end,
            backward_start=backward_start,
            trained=list(shapes.values()),
            unhooked=sorted(unhooked),
            intercepted=sorted(observer.intercepted),
            compiled=opaque,
            compiled_calls=count_compiled(self._watch.nodes),
            notes=list(notes_on(observer, workload, output)),
            extent=extent,
            calls=calls,
            regions=dict(workload.regions),
            drawing=sorted(regions.drawing),
            replaces_checkpointing=bool(theirs),
            sparse_rows={
                id(originals[p]): storages_of(p.grad)[0].nbytes() // (8 * p.grad.sparse_dim())
                for p in trainable
                if p.grad is not None and p.grad.is_sparse
            },
        )
        bound_data_sizes(trace)
        return trace

    @contextmanager
    def _observing(self) -> Iterator[None]:
        observer = self._observer
        observer.push_under_others()
        try:
            with (
                emulating(observer.planned if self._absent else None),
                CallWatcher(observer, self._losses, self._draws),
            ):
                yield
        finally:
            observer.pop_from_under_others()

    def _forward(self, workload: Workload, hooks: HookSwitch, unhooked: list[str]) -> Any:
        scopes, states_before = self._scopes, _generator_states()

        def follow() -> None:
            hooks.set(module_of(scopes.current) not in unhooked)

        try:
            with scopes.following(follow, unwrapped(workload.model)), self._draws.rigged():
                follow()
                output = workload.forward()
        except RuntimeError as error:
            innermost = module_of(scopes.innermost)
            if rejects_hooks(error) and innermost not in unhooked:
                raise RejectsHooks(innermost) from error
            raise
        finally:
            hooks.set(False)
        self._observer.legality.end_forward()
        if (stashed := _generator_states() - states_before) and self._observer.planned.kind.is_host:
            # The user's checkpoints each stash one, and make two more while they replay.
            self._observer.ledger.hold("buffers", [(stashed + 2) * torch.get_rng_state().numel()])
        return output

    def _extent(self, output: Any) -> Extent:
        def shape_of(saved: Any) -> Any:
            return getattr(getattr(saved, "spec", saved), "shape", None)

        with without_function_modes():
            nodes = autograd_nodes(tensors_of_batch(output))
            return extent_of(nodes, self._observer.planned.kind.is_host, shape_of)


def _generator_states() -> int:
    """How many live. No op makes them, but with the collector off they are all still young."""
    shape = torch.get_rng_state().shape
    young = (thing for thing in gc.get_objects(0) if type(thing) is Tensor)
    return sum(t.dtype is torch.uint8 and not t.is_nested and t.shape == shape for t in young)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep the cycle collector from moving lifetimes, and fake tensors from logging tracebacks."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    collecting, silent = gc.isenabled(), logger.disabled
    gc.disable()
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = silent
        if collecting:
            gc.enable()
