"""Run one step under the observer, on fake tensors if it can, and return it as a `Step`."""

from __future__ import annotations

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import PlannerError
from ..hook_switch import HookSwitch, rejects_hooks
from ..ops import storages_of
from ..progress import Progress, no_progress
from ..scopes import Scopes, module_of, module_paths
from ..step import Kind, Step, Storage
from ..workload import Workload, find_tensors, outside_autocast, own_loss
from .backward import BackwardWatch, sum_gradients_in_place
from .call_watcher import CallWatcher
from .cuda_kernels import CudaKernels
from .data_sizes import bound_data_sizes
from .executors import FakeExecutor, NeedsRealData, RealExecutor
from .loss_sites import LossSites
from .observer import Observer
from .sandbox import sandbox


class _RejectsHooks(Exception):
    """Its argument is the path of a module that cannot run under saved-tensor hooks."""


def trace(workload: Workload, progress: Progress = no_progress, as_cuda: bool = False) -> Step:
    """`as_cuda` swaps in CUDA's kernels, for a model that is not on a GPU."""
    needs_real: str | None = None
    tensors = [*workload.model.parameters(), *find_tensors((workload.args, workload.kwargs))]
    on_meta = any(tensor.is_meta for tensor in tensors)
    unhooked: list[str] = []
    while True:
        executor = (RealExecutor if needs_real else FakeExecutor)(workload.device)
        try:
            step = _trace_with(executor, workload, unhooked, progress, as_cuda)
        except _RejectsHooks as rejection:
            unhooked.append(rejection.args[0])
        except PlannerError:
            raise
        except Exception as error:
            if needs_real:
                raise PlannerError(
                    f"The step fails on sample_input: {type(error).__name__}: {error}"
                ) from error
            known = isinstance(error, NeedsRealData)
            needs_real = str(error) if known else f"fake tensors raised {type(error).__name__}"
            if on_meta:
                raise PlannerError(
                    f"The step cannot be traced without values: {error}. If sample_input is "
                    "right, build the model on a real device instead of on `meta`."
                ) from error
        else:
            if needs_real:
                step.notes.insert(0, f"Traced on real tensors, because {needs_real}.")
            if needs_real and as_cuda:
                step.notes.append(
                    "Attention is counted as the CPU runs it. Plan on the GPU instead."
                )
            return step
        finally:
            executor.restore()


def _trace_with(
    executor: RealExecutor,
    original: Workload,
    unhooked: list[str],
    progress: Progress,
    as_cuda: bool,
) -> Step:
    with (
        _undisturbed(),
        torch.inference_mode(False),
        torch.enable_grad(),
        sandbox(original, executor.stand_in) as workload,
    ):
        scopes = Scopes(module_paths(workload.model))
        observer = Observer(executor, scopes, progress)
        observer.as_cuda = as_cuda
        return _run(workload, observer, scopes, unhooked)


def _run(workload: Workload, observer: Observer, scopes: Scopes, unhooked: list[str]) -> Step:
    model = workload.model
    inputs = list(find_tensors((workload.args, workload.kwargs, workload.target)))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    _register(observer, "parameters", model.named_parameters())
    _register(observer, "buffers", model.named_buffers())
    _register(observer, "inputs", (("input", tensor) for tensor in inputs))

    hooks = HookSwitch(observer.pack, observer.unpack)
    states_before = _generator_states()
    losses, watch = LossSites(observer, scopes), BackwardWatch(observer)
    with _observing(observer, losses):
        output = _forward(workload, scopes, hooks, unhooked)
        observer.note_unfilled()
        if stashed := _generator_states() - states_before:
            # The user's checkpoints each stash one, and make two more while they replay.
            nbytes = (stashed + 2) * torch.get_rng_state().numel() * (workload.device.type == "cpu")
            observer.storages.append(Storage(nbytes, "buffers"))
        forward_end, observer.phase = observer.tick, "loss"
        with hooks.switched_on():
            loss = workload.loss(output)
        backward_start, observer.phase = observer.tick, "backward"
        with outside_autocast(), watch.around(loss, [*trainable, *inputs]):
            loss.backward()

    observer.stopped = True
    for leaf in (*trainable, *inputs):
        if leaf.is_leaf and leaf.grad is not None:
            for storage in storages_of(leaf.grad):
                record = observer.storages[observer.index_of(storage)]
                record.kind = "gradients"
                if workload.grad_accumulation and id(leaf) in watch.accumulated:
                    # It is added to a gradient that has been there since the last micro-batch.
                    observer.storages.append(replace(record, born=0, made_by_step=False))
                    record.kind, record.freed = "temporaries", watch.accumulated[id(leaf)] + 1
    sum_gradients_in_place(observer)
    step = Step(
        graph=observer.graph,
        ops=observer.ops,
        losses=losses.finish(watch.nodes, watch.runs),
        storages=observer.storages,
        device=observer.executor.device.type,
        forward_end=forward_end,
        backward_start=backward_start,
        trained_sizes=[_nbytes(p) for p in trainable if p.grad is not None],
        unhooked=sorted(unhooked),
        intercepted=sorted(observer.intercepted),
        notes=_notes(workload, output, observer),
    )
    bound_data_sizes(step)
    return step


def _forward(workload: Workload, scopes: Scopes, hooks: HookSwitch, unhooked: list[str]) -> Any:
    def follow() -> None:
        hooks.set(module_of(scopes.current) not in unhooked)

    try:
        with scopes.following(follow, workload.model):
            follow()
            return workload.forward()
    except RuntimeError as error:
        innermost = module_of(scopes.innermost)
        if rejects_hooks(error) and innermost not in unhooked:
            raise _RejectsHooks(innermost) from error
        raise
    finally:
        hooks.set(False)


@contextmanager
def _observing(observer: Observer, losses: LossSites) -> Iterator[None]:
    observer.push_under_others()
    try:
        with CudaKernels() if observer.as_cuda else nullcontext(), CallWatcher(observer, losses):
            yield
    finally:
        observer.pop_from_under_others()


def _generator_states() -> int:
    """How many live. No op makes them, but with the collector off they are all still young."""
    shape = torch.get_rng_state().shape
    young = (thing for thing in gc.get_objects(0) if type(thing) is Tensor)
    return sum(t.dtype is torch.uint8 and not t.is_nested and t.shape == shape for t in young)


def _register(observer: Observer, kind: Kind, tensors: Iterator[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors:
        for storage in storages_of(tensor):
            observer.index_of(storage, kind, name)


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _notes(workload: Workload, output: Any, observer: Observer) -> list[str]:
    notes = []
    if workload.loss_fn is None and own_loss(output) is None:
        notes.append(
            "The loss is a stand-in, the mean of each float output. Pass loss_fn to count yours."
        )
    if observer.value_readers:
        first, *others = (scope or "the root" for scope in observer.value_readers)
        more = f" and {len(others)} more" if others else ""
        notes.append(
            f"Values are read in {first}{more}. Other batches may take other branches: "
            "they stay exact, and warn if they hold more."
        )
    return notes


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
