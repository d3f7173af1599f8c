"""Run a collective as if every other rank sent what this one does, without telling them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import needs
from .ops import schema_of


def run_mock_collective(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*_with_mock_groups(op, args), **kwargs)


@needs("Planning a step that runs collectives")
def _with_mock_groups(op: Any, args: Sequence[Any]) -> list[Any]:
    c10d: Any = torch._C._distributed_c10d
    changed = list(args)
    for at, argument in enumerate(schema_of(op).arguments[: len(args)]):
        if argument.name == "process_group":
            changed[at] = _twin(c10d.ProcessGroup.unbox(args[at]))[0].boxed()
        elif argument.name == "group_name":
            own = c10d._resolve_process_group(args[at]) if isinstance(args[at], str) else args[at]
            changed[at] = _twin(own)[1]
    return changed


def _twin(group: Any) -> tuple[Any, str]:
    return _fake_group(group.rank(), group.size())


@functools.cache
def _fake_group(rank: int, size: int) -> tuple[Any, str]:
    c10d: Any = torch._C._distributed_c10d
    group, name = c10d.ProcessGroup(dist.HashStore(), rank, size), f"planner_{rank}_of_{size}"
    backend = c10d.FakeProcessGroup._create_internal(rank, size)
    for kind in ("cpu", "cuda"):
        group._register_backend(torch.device(kind), group.BackendType.CUSTOM, backend)
    c10d._register_process_group(name, group)
    return group, name
