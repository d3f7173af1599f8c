"""Read FSDP2's settings and hooks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..ir.errors import PlannerError
from ..patches import Slot
from . import needs
from .modules import is_sharded
from .tensors import handles_dispatch


@dataclass(frozen=True, eq=False)
class Unit:
    """What one call of `fully_shard` gathers and reduces together."""

    modules: tuple[nn.Module, ...]
    parameters: tuple[nn.Parameter, ...]
    ranks: int
    reshards: bool
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    casts_inputs: bool = True
    syncs: bool = True
    is_on_the_host: bool = False
    """Under `CPUOffloadPolicy` on an accelerator: its shards, their gradients and their state."""
    forward_prefetch: tuple[nn.Module, ...] = ()
    backward_prefetch: tuple[nn.Module, ...] = ()


@needs("FSDP")
def fsdp_slots(module: nn.Module) -> list[Slot]:
    return [
        Slot(hooks, key, hook)
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in hooks.items()
        if str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
    ]


def fsdp_syncs(module: nn.Module) -> bool:
    units = filter(is_sharded, module.modules())
    first = next((group for unit in units for group in _fsdp_groups(unit)), None)
    return first is None or first.reduce_grads


def shards_in(model: nn.Module) -> Iterator[Any]:
    return (part.sharded_param for part in _fsdp_params(filter(is_sharded, model.modules())))


def shards_by_gathered(model: nn.Module) -> dict[int, nn.Parameter]:
    """By the id of each whole parameter that FSDP has put in its place at some time."""
    modules = filter(is_sharded, model.modules()) if torch.distributed.is_initialized() else ()
    parts = _fsdp_params(modules)
    return {id(getattr(part, "_unsharded_param", None)): part.sharded_param for part in parts}


@needs("FSDP")
def unsynced_gradients(module: nn.Module) -> list[torch.Tensor]:
    """The whole ones that a unit holds while its sync is off, which its shards do not show."""
    found = []
    for part in _fsdp_params([module]):
        whole = getattr(part, "_unsharded_param", None)
        found += [getattr(whole, "grad", None), part.unsharded_accumulated_grad]
    return [gradient for gradient in found if gradient is not None]


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's shard itself, if it is sharded."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor


def _fsdp_params(units: Iterable[nn.Module]) -> Iterator[Any]:
    return (part for unit in units for group in _fsdp_groups(unit) for part in group.fsdp_params)


@needs("FSDP")
def _fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has at most one.
    return [*filter(None, [state._fsdp_param_group] if groups is None else groups)]


@needs("FSDP")
def read_unit(module: Any, is_root: bool = False) -> Unit:
    state, groups = module._get_fsdp_state(), _fsdp_groups(module)
    parts = list(_fsdp_params([module]))
    unusual = {
        "a mesh for each parameter": len(groups) > 1,
        "a number for reshard_after_forward": any(g._use_post_forward_mesh for g in groups),
        "set_reshard_after_backward(False)": any(not g.reshard_after_backward for g in groups),
        "several reduce-scatter buffers": any(
            getattr(group, "reduce_scatter_max_input_buffers", 1) > 1 for group in groups
        ),
        "shards along a later dimension": any(part.fsdp_placement.dim for part in parts),
        "tensor parallelism": any(part.is_dtensor for part in parts),
        "parameters of a tensor subclass": any(
            handles_dispatch(type(part.sharded_param._local_tensor)) for part in parts
        ),
    }
    if setting := next((name for name, is_used in unusual.items() if is_used), None):
        raise PlannerError(f"FSDP with {setting} cannot be planned. Shard without it.")
    policy, is_spared = state._mp_policy, is_root and state._auto_reshard_after_forward
    return Unit(
        modules=tuple(state._modules),
        parameters=tuple(part.sharded_param for part in parts),
        ranks=getattr(groups[0].mesh_info, "shard_mesh_size", 1) if groups else 1,
        reshards=not is_spared and any(group._reshard_after_forward for group in groups),
        param_dtype=policy.param_dtype,
        reduce_dtype=policy.reduce_dtype or policy.param_dtype,
        output_dtype=policy.output_dtype,
        casts_inputs=policy.cast_forward_inputs,
        is_on_the_host=any(part.offload_to_cpu and part.device.type != "cpu" for part in parts),
        syncs=all(group.reduce_grads for group in groups),
        forward_prefetch=tuple(other._modules[0] for other in state._states_to_forward_prefetch),
        backward_prefetch=tuple(other._modules[0] for other in state._states_to_backward_prefetch),
    )
