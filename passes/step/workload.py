"""The user's description of a step: a model, a batch and a loss."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..devices import device_of
from ..devices.base import Device
from ..introspect.modules import check_is_module, refuse_lazy_modules, unwrapped
from ..introspect.tensors import find_tensors, shape_of, tensors_of_batch
from ..ir.errors import PlannerError, StepFailed
from ..torch_compat.autograd import autograd_nodes
from ..torch_compat.modules import is_sharded
from ..torch_compat.tensors import map_tensors
from .distributed import Parallelism, assume_parallelism, find_parallelism


@dataclasses.dataclass(frozen=True)
class Workload:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss_fn: Callable[..., Any] | None = None
    target: Any = None
    grad_accumulation: bool = False
    parallelism: Parallelism = dataclasses.field(default_factory=Parallelism)
    waiting_batches: int = 0
    """Further batches that the loop keeps on the device."""
    no_grad_apart: bool = True
    """As in a plan's layout. Only an older plan that is priced again needs it off."""
    replaces_checkpointing: bool = False
    dtype: torch.dtype | None = None
    """Plan as if its float32 tensors were cast to this."""
    resident_gradients: frozenset[int] = frozenset()
    """The ids of parameters that have gradients already, whether or not this step adds to them."""
    is_apart: bool = False
    """Other ranks may not be tracing now, so its collectives must not reach them."""
    is_made_up: bool = False
    """The batch was enlarged, so its indices may be out of range."""
    beside_bytes: int = 0
    """What else is in the storages of the batch that it was made from."""
    optimizers: tuple[Optimizer, ...] = ()
    """Those that may step inside the call, or its backward."""
    updating: tuple[Optimizer, ...] = ()
    """Those that are known to update its weights, whatever the options say."""
    is_a_function: bool = False
    """Its plan follows it if it calls `backward` itself, or runs a model inside backward."""
    retains_graph: bool = False
    """The loop's backward keeps the graph until after the optimizer's step."""

    def forward(self) -> Any:
        return self.model(*self.args, **self.kwargs)

    def cast(self, stand_in: Tensor) -> Tensor:
        is_cast = self.dtype and stand_in.dtype is torch.float32
        return stand_in.to(self.dtype) if is_cast else stand_in

    def loss(self, output: Any) -> Tensor:
        if self.loss_fn is None:
            loss = default_loss(output)
        elif self.target is None:
            loss = self.loss_fn(output)
        else:
            loss = self.loss_fn(output, self.target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise PlannerError(f"loss_fn must return a scalar tensor, not {got}. Reduce it.")
        if not loss.requires_grad:
            raise _nothing_to_train()
        return loss

    @property
    def is_on_meta(self) -> bool:
        tensors = (*self.model.parameters(), *tensors_of_batch((self.args, self.kwargs)))
        return any(tensor.is_meta for tensor in tensors)

    @property
    def device(self) -> Device:
        return device_of([*self.model.parameters()] or tensors_of_batch((self.args, self.kwargs)))


def describe_step(
    model: nn.Module,
    sample_input: Any,
    loss_fn: Callable[..., Any] | None = None,
    target: Any = None,
    grad_accumulation: bool = False,
    keywords: Mapping[str, Any] | None = None,
) -> Workload:
    check_is_module(model)
    if loss_fn is not None and not callable(loss_fn):
        raise PlannerError(f"loss_fn must be callable, not {type(loss_fn).__name__}.")
    if target is not None and loss_fn is None:
        raise PlannerError("target was given without a loss_fn to compare it with the output.")
    refuse_lazy_modules(model)
    if isinstance(sample_input, Mapping):
        args, kwargs = (), dict(sample_input)
    else:
        args, kwargs = tuple(sample_input) if type(sample_input) is tuple else (sample_input,), {}
    kwargs.update(keywords or {})
    for module in filter(is_sharded, model.modules()):
        module.reshard()  # type: ignore[operator]  # A forward alone leaves the root gathered.
    parallelism = find_parallelism(model)
    workload = Workload(model, args, kwargs, loss_fn, target, grad_accumulation, parallelism)
    if not parallelism or (device := workload.device).kind.is_host:
        return workload
    args, kwargs = on_device((args, kwargs), device.place)  # As DDP and FSDP do.
    return dataclasses.replace(workload, args=args, kwargs=kwargs)


def assuming_parallelism(
    workload: Workload, ddp: bool, fsdp: int | None, fsdp_dtype: torch.dtype | None
) -> Workload:
    """The step of one rank, for a plain model that is to be wrapped later."""
    assumed = assume_parallelism(unwrapped(workload.model), ddp, fsdp, fsdp_dtype)
    if assumed and workload.parallelism:
        raise PlannerError("The model is already under DDP or FSDP. Leave out ddp and fsdp.")
    return dataclasses.replace(workload, parallelism=assumed) if assumed else workload


def step_failure(error: Exception) -> StepFailed:
    """It is of the error's own class too, so that the user's `except` still catches it."""
    message = f"The step fails on sample_input: {type(error).__name__}: {error}"
    try:
        kind: Any = type("PlannerError", (StepFailed, type(error)), {"__str__": lambda _: message})
        failure = kind.__new__(kind)
    except TypeError:
        return StepFailed(message)
    failure.args = error.args
    vars(failure).update(vars(error))
    return failure


def default_loss(output: Any) -> Tensor:
    return _stand_in_loss(output) if (loss := own_loss(output)) is None else loss


def own_loss(output: Any) -> Tensor | None:
    """The output itself, its `loss`, or else a scalar in it that all the rest leads to."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, Tensor):
        return loss if loss.numel() == 1 else None
    trained = [tensor for tensor in find_tensors(output) if tensor.grad_fn]
    for scalar in (tensor for tensor in trained if not tensor.dim()):
        if {tensor.grad_fn for tensor in trained} <= set(autograd_nodes([scalar])):
            return scalar
    return None


def _stand_in_loss(output: Any) -> Tensor:
    means = [tensor.mean() for tensor in find_tensors(output) if tensor.requires_grad]
    if not means:
        raise _nothing_to_train()
    return sum(means[1:], means[0]).real


def _nothing_to_train() -> PlannerError:
    return PlannerError(
        "Nothing in the step needs a gradient, so there is no backward pass to plan. "
        "Unfreeze a parameter, and check that the loss is returned, and is not detached."
    )


def on_device(batch: Any, device: torch.device) -> Any:
    """A tokenizer's batch is no container that torch can see into, so it moves itself."""
    if hasattr(batch, "to"):
        return batch.to(device)
    return map_tensors(lambda tensor: tensor.to(device), batch)


@contextmanager
def gradients_restored(leaves: list[Tensor]) -> Iterator[None]:
    """Shield tensors that no stand-in replaced, such as a loss function's own parameters."""
    before = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient


def describe_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    """As a plan's assumptions have them."""
    fields = (a.items() if isinstance(a, Mapping) else [("input", a)] for a in args)
    return tuple(
        f"{name} {str(tensor.dtype).removeprefix('torch.')}[{'x'.join(map(str, shape_of(tensor)))}]"
        + _padding(str(name), tensor)
        for name, value in (*itertools.chain(*fields), *kwargs.items())
        for tensor in tensors_of_batch(value)
    )


def _padding(name: str, tensor: Tensor) -> str:
    """Libraries skip a mask of all ones, so a padded batch takes another path, and more memory."""
    is_mask = "mask" in name and not tensor.is_floating_point() and not tensor.is_meta
    return " (unpadded)" if is_mask and tensor.layout is torch.strided and tensor.all() else ""
