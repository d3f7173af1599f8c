"""The memory that no decision changes."""

from collections import defaultdict

import numpy as np

from cost_models.hardware import Hardware
from cost_models.memory import checksum_scratch
from cost_models.optimizer import OptimizerMemory

from ..ir.graph import NEVER, Save, Storage, Trace, costs_of, storages_in
from ..ir.problem import Profile


def is_ours(storage: Storage, save: Save) -> bool:
    """Whether a plan's hooks see this save. Those of the loss function come too late."""
    return storage.made_by_step and save.in_forward


def freed_without_our_saves(storage: Storage) -> int:
    pinning = (s.released for s in storage.saves if s.released == NEVER or not is_ours(storage, s))
    return max(storage.freed, max(pinning, default=0))


class Profiles:
    """Adds up lifetimes, by kind."""

    def __init__(self, op_count: int) -> None:
        self._op_count = op_count
        self._changes: dict[str, Profile] = defaultdict(lambda: np.zeros(op_count + 1, np.int64))

    def hold(self, kind: str, nbytes: int, start: int, end: int) -> None:
        self._changes[kind][min(start, self._op_count)] += nbytes
        self._changes[kind][min(end, self._op_count)] -= nbytes

    def by_kind(self) -> dict[str, Profile]:
        return {kind: np.cumsum(change[:-1]) for kind, change in self._changes.items()}


def fixed_memory(
    trace: Trace, hardware: Hardware, optimizer: OptimizerMemory
) -> dict[str, Profile]:
    """Bytes at each op, by kind. The last entry is for the optimizer's step."""
    storages, costs = storages_in(trace.graph), costs_of(trace.graph)
    op_count = len(costs) + 1
    hold = (profiles := Profiles(op_count)).hold
    for storage in storages:
        end = freed_without_our_saves(storage)
        start = 0 if end == NEVER and not storage.made_by_step else storage.born
        if end == NEVER and storage.kind in ("activations", "temporaries"):
            # The last step's copy lives until the model, or the loss, has returned again.
            is_the_models = storage.born < trace.forward_end and not storage.on_context
            replaced = trace.forward_end if is_the_models else trace.backward_start
            hold("held output", storage.nbytes, 0, replaced)
            hold("held output", storage.nbytes, start, end)
        else:
            hold(storage.kind, storage.nbytes, start, end)
    lasting = (s.nbytes for s in storages if s.saves or s.freed == NEVER)
    spare = trace.streams * hardware.workspace_bytes + hardware.kind.scalar_bytes
    if not hardware.kind.is_host:
        spare += checksum_scratch(max((s.nbytes for s in storages), default=0))
    hold("temporaries", spare + hardware.kind.margin_bytes(lasting), 0, op_count)
    hold("optimizer state", optimizer.state_bytes, 0, op_count)
    hold("temporaries", optimizer.temporary_bytes, op_count - 1, op_count)
    fixed = profiles.by_kind()
    fixed["temporaries"][:-1] += np.array([cost.scratch_bytes for cost in costs], np.int64)
    return fixed
