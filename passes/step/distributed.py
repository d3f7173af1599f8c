"""How DDP or FSDP spreads a step over ranks: read from a wrapped model, or assumed."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cost_models.call import TensorSpec

from ..introspect.modules import module_paths, unwrapped
from ..ir.errors import PlannerError
from ..torch_compat.fsdp import Unit, read_unit, shards_in
from ..torch_compat.modules import active_ddp, is_a, is_sharded

DdpHolds = set[Literal["buckets", "gradients", "outputs"]]

_UNSUPPORTED = {"FullyShardedDataParallel": "FSDP1", "DDP": "replicate()"}
_UNSUPPORTED |= {"ReplicateModule": "replicate()", "DeepSpeedEngine": "DeepSpeed"}


@dataclass(frozen=True, eq=False)
class Replica:
    """A module under DDP."""

    module: nn.Module
    bucket_views: bool = False
    clones_outputs: bool = False


@dataclass(frozen=True)
class Parallelism:
    replicas: tuple[Replica, ...] = ()
    units: tuple[Unit, ...] = ()
    """The outermost comes first."""

    def __bool__(self) -> bool:
        return bool(self.replicas or self.units)

    @cached_property
    def _units_by_parameter(self) -> dict[int, Unit]:
        return {id(parameter): unit for unit in self.units for parameter in unit.parameters}

    def unit_of(self, parameter: Tensor) -> Unit | None:
        return self._units_by_parameter.get(id(parameter))

    def resident(self, parameter: Tensor) -> TensorSpec:
        """What one rank keeps of a parameter on its device."""
        if (unit := self.unit_of(parameter)) and unit.is_on_the_host:
            return TensorSpec.contiguous([0] * max(1, parameter.dim()), parameter.dtype)
        return self.shard(parameter)

    def shard(self, parameter: Tensor) -> TensorSpec:
        """Shards are padded to one size."""
        shape = list(parameter.shape)
        if shape and (unit := self.unit_of(parameter)):
            shape[0] = -(-shape[0] // unit.ranks)
        return TensorSpec.contiguous(shape, parameter.dtype)

    @property
    def are_gradients_in_buffers(self) -> bool:
        return bool(self.units) or any(replica.bucket_views for replica in self.replicas)

    def ddp_holds(self, grad_accumulation: bool) -> DdpHolds:
        """Gradients that accumulate without syncing are no views of the buckets."""
        holds: DdpHolds = {"buckets"} if self.replicas else set()
        if any(grad_accumulation or not replica.bucket_views for replica in self.replicas):
            holds.add("gradients")
        if any(replica.clones_outputs for replica in self.replicas):
            holds.add("outputs")
        return holds


def find_parallelism(model: nn.Module) -> Parallelism:
    """Those in the model, and a DDP that is calling it."""
    for module in model.modules():
        other = next((name for kind, name in _UNSUPPORTED.items() if is_a(module, kind)), None)
        if other or (isinstance(module, nn.DataParallel) and len(module.device_ids) > 1):
            raise PlannerError(
                f"A model under {other or 'DataParallel'} cannot be planned. Wrap it in "
                "DistributedDataParallel, or shard it with fully_shard, and then plan."
            )
    replicas = tuple(
        Replica(
            unwrapped(model if ddp is active_ddp() else ddp),
            ddp.gradient_as_bucket_view and not getattr(ddp, "batched_grad_copy", False),
            ddp.find_unused_parameters or ddp.static_graph,
        )
        for ddp in _ddps(model)
    )
    return Parallelism(replicas, _read_units(model))


def ranks_on_this_host() -> int:
    """Launchers say so. Without one, each rank is taken to have a card, or all to share a CPU."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 1
    ranks = torch.distributed.get_world_size()
    return int(os.environ.get("LOCAL_WORLD_SIZE", min(ranks, torch.cuda.device_count() or ranks)))


def process_groups(model: object) -> list[Any]:
    """Through these, one after the other, every rank of the model can be reached."""
    if not isinstance(model, nn.Module):
        return []
    if ddps := _ddps(model):
        return [ddps[0].process_group]
    first = next(shards_in(model), None)
    return [] if first is None else first.device_mesh.get_all_groups()


def _ddps(model: nn.Module) -> list[DistributedDataParallel]:
    modules = dict.fromkeys([*model.modules(), active_ddp()])
    return [m for m in modules if isinstance(m, DistributedDataParallel)]


def _read_units(model: nn.Module) -> tuple[Unit, ...]:
    sharded = list(filter(is_sharded, model.modules()))
    if sharded and not set(sharded) <= set(sharded[0].modules()):
        raise PlannerError(
            "Blocks are sharded but their root is not. Call fully_shard on each block, then on the "
            "whole model, and then plan."
        )
    units = ((module, read_unit(module, module is sharded[0])) for module in sharded)
    return tuple(unit for module, unit in units if module is unit.modules[0])


def assume_parallelism(
    model: nn.Module, ddp: bool, fsdp: int | None, dtype: torch.dtype | None
) -> Parallelism:
    """DDP with its defaults, or FSDP with a unit for each block and one for the rest."""
    if fsdp is None:
        if dtype is not None:
            raise PlannerError("fsdp_dtype needs fsdp, the number of ranks.")
        return Parallelism(replicas=(Replica(model),) if ddp else ())
    if ddp:
        raise PlannerError("Give either ddp or fsdp, not both.")
    if type(fsdp) is not int or fsdp < 1:
        raise PlannerError(f"fsdp must be a number of ranks, such as 8, not {fsdp!r}.")
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise PlannerError(f"fsdp_dtype must be torch.bfloat16 or torch.float16, not {dtype!r}.")
    root = Unit((model,), (), fsdp, False, dtype, dtype and torch.float32)
    rest, blocks = dict.fromkeys(model.parameters()), []
    for block in dict.fromkeys(_blocks(model)):
        own = tuple(parameter for parameter in block.parameters() if parameter in rest)
        for parameter in own:
            del rest[parameter]
        blocks.append(replace(root, modules=(block,), parameters=own, reshards=True))
    return Parallelism(units=(replace(root, parameters=tuple(rest)), *blocks))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists that have parameters."""
    for child in module.children():
        is_listed = isinstance(module, (nn.ModuleList, nn.Sequential))
        if not is_listed or isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _blocks(child)
        elif list(child.parameters()):
            yield unwrapped(child)


def describe_units(parallelism: Parallelism, model: nn.Module) -> dict[str, str]:
    """By path, the settings that a plan's peak rests on."""

    def describe(unit: Unit) -> str:
        dtypes = {"gathers": unit.param_dtype, "reduces": unit.reduce_dtype}
        dtypes["returns"] = unit.output_dtype
        counts = {"joins": len(unit.modules) - 1, "prefetches forward": len(unit.forward_prefetch)}
        counts["prefetches backward"] = len(unit.backward_prefetch)
        words = [f"{unit.ranks} ranks", "reshards" if unit.reshards else "stays gathered"]
        words += ["waits on the host"] * unit.is_on_the_host
        words += [f"{verb} {value}" for verb, value in (dtypes | counts).items() if value]
        return ", ".join(words).replace("torch.", "")

    paths = module_paths(model) if parallelism.units else {}
    return {
        paths[id(module)]: describe(unit) for unit in parallelism.units for module in unit.modules
    }
