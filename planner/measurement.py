"""`measure`: run the step for real, and read the allocator."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from passes.devices.base import Device
from passes.introspect.grad_fns import leaves_of
from passes.introspect.tensors import all_storages, tensors_of_batch
from passes.ir.errors import PlannerError
from passes.patches import Slot, replaced
from passes.runtime.monitor import as_a_trial
from passes.sandbox import state_restored
from passes.sandbox.journal import unwatched
from passes.sandbox.rng import private_rng
from passes.sandbox.stand_ins import StandIns
from passes.step.autocast import CachedCasts, outside_autocast
from passes.step.optimizers import Optimizers, build_optimizer, checked_optimizers
from passes.step.workload import Workload, describe_step, gradients_restored, step_failure
from passes.torch_compat.autograd import autograd_nodes
from passes.torch_compat.tensors import map_tensors
from passes.trace.executors import RealExecutor


@dataclass(frozen=True)
class Measurement:
    peak_bytes: int
    step_seconds: float
    """The fastest of three steps."""
    slowest_seconds: float = 0.0


def measure(
    model: nn.Module,
    sample_input: Any,
    *,
    loss_fn: Callable[..., Any] | None = None,
    target: Any = None,
    optimizer: str | Optimizer | list[Optimizer] = "adamw",
    grad_accumulation: bool = False,
) -> Measurement:
    """The real peak and time of a training step, with or without a plan applied.

    The model is left as it was.

    Args:
        model: Five steps are run on it, and its weights are put back from a copy on the host.
        sample_input: The batch, as for `optimize`. So are the other arguments.
    """
    workload = describe_step(model, sample_input, loss_fn, target, grad_accumulation)
    with training(workload, checked_optimizers(optimizer)) as loop:
        return loop.measure()


class Loop:
    """The loop by which a budget is defined."""

    def __init__(
        self, workload: Workload, optimizers: list[Optimizer], release_casts: Callable[[], None]
    ) -> None:
        self.workload, self._optimizers, self._release_casts = workload, optimizers, release_casts
        self.loss: Tensor | None = None
        self._output: Any = None
        batch = (workload.args, workload.kwargs, workload.target)
        self._inputs = list(tensors_of_batch(batch))
        self._ours = set(map(id, (*workload.model.parameters(), *self._inputs)))

    def measure(self) -> Measurement:
        peak, seconds = self.peak_bytes(), [self.timed_step() for _ in range(3)]
        return Measurement(peak, min(seconds), max(seconds))

    def accumulate(self) -> None:
        for _ in range(2 if self.workload.grad_accumulation else 1):
            self._output = self.workload.forward()
            self.loss = self.workload.loss(self._output)
            leaves = leaves_of(autograd_nodes([self.loss]))
            foreign = [leaf for leaf in leaves if id(leaf) not in self._ours]
            self._release_casts()
            with outside_autocast(), gradients_restored(foreign):
                self.loss.backward()
            for tensor in self._inputs:
                tensor.grad = None

    def step(self) -> None:
        self.accumulate()
        for optimizer in self._optimizers:
            with outside_autocast():
                optimizer.step()
        self.workload.model.zero_grad()

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.step()

    def peak_bytes(self) -> int:
        """Over two steps, since the second has the first's output and optimizer state."""
        device, model = self.workload.device, self.workload.model
        tensors = (*model.parameters(), *model.buffers(), *self._inputs)
        storages = set(all_storages(tensors))
        return device.peak_bytes(lambda: self.steps(2), storages)

    def timed_step(self) -> float:
        with unwatched():  # Earlier steps have shown what code it runs.
            start = now(self.workload.device)
            self.step()
            return now(self.workload.device) - start


def now(device: Device) -> float:
    device.synchronize()
    return time.perf_counter()


@contextmanager
def training(original: Workload, optimizers: Optimizers) -> Iterator[Loop]:
    """Train the model's own weights, with a copy on the host to put them back from."""
    if any(parameter.is_meta for parameter in original.model.parameters()):
        raise PlannerError("A model on `meta` can be planned but not run. Build it on a device.")
    if original.parallelism:
        raise PlannerError(
            "A step under DDP or FSDP cannot be measured without changing the engine's state. "
            "Read torch.cuda.max_memory_allocated() in your own loop."
        )
    executor = RealExecutor(original.device)
    stand_ins = StandIns(executor.stand_in)
    parameters = list(original.model.parameters())
    on_a_card = () if original.device.kind.is_host else original.model.modules()
    rnns = [module for module in on_a_card if isinstance(module, nn.RNNBase)]
    batch = original.args, original.kwargs, original.target

    def in_its_place(tensor: Tensor) -> Tensor | None:
        """A function mode would change the step's time, and which kernels some layers take."""
        stand_ins.note(tensor)
        return stand_ins.swapped(tensor)

    try:
        for storage in all_storages(parameters):
            executor.back_up(storage)
        own = {id(tensor): stand_ins.of(tensor) for tensor in parameters}
        args, kwargs, target = map_tensors(stand_ins.of, batch)
        rng = private_rng(original.device, is_alone=True)
        root = original.model, original.loss_fn, args, kwargs, target
        with (
            torch.enable_grad(),
            as_a_trial(),
            gradients_restored([t for t in tensors_of_batch(batch) if t.is_leaf]),
            CachedCasts() as casts,
            # cuDNN draws their dropout from a state of its own, which could not be put back.
            replaced((Slot(vars(rnn), "dropout", rnn.dropout), 0.0) for rnn in rnns),  # type: ignore[arg-type, misc]
            state_restored(root, rng, in_its_place),
        ):
            workload = replace(original, args=args, kwargs=kwargs, target=target)
            built = (build_optimizer(each, own) for each in optimizers)
            yield Loop(workload, list(filter(None, built)), casts.release)
    except (PlannerError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise step_failure(error) from error
    finally:
        executor.restore()
