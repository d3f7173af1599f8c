"""Put FLOPs, time and scratch memory on every op of a traced step."""

from __future__ import annotations

import torch

from cost_models.call import Call
from cost_models.flops import flops
from cost_models.hardware import Hardware
from cost_models.memory import Footprint, allocated_bytes, estimate_footprint
from cost_models.timing import op_seconds

from .probe import can_probe, probe
from .runtime.shortcuts import replayed_as
from .step import Op, Step


def annotate(step: Step, hardware: Hardware, device: torch.device | None) -> None:
    """`device` is where small calls may be run to measure their scratch; None if not at hand."""
    ops = step.ops
    costs = {
        call: (flops(call), op_seconds(call, hardware), footprint)
        for call, footprint in footprints(ops, hardware.device, device).items()
    }
    for op in ops:
        if op.call:
            op.flops, op.seconds, (op.scratch_bytes, sizes) = costs[op.call]
            cheaper, held = replayed_as(op.call) if hardware.device == "cpu" else (op.call, 0)
            op.replay_seconds = op.seconds if cheaper is op.call else op_seconds(cheaper, hardware)
            op.tape_bytes += held
            if len(sizes) == len(op.makes):
                for index, nbytes in zip(op.makes, sizes, strict=True):
                    step.storages[index].nbytes = max(step.storages[index].nbytes, nbytes)
            else:
                op.scratch_bytes += max(
                    0, sum(sizes) - sum(step.storages[i].nbytes for i in op.makes)
                )
    for storage in step.storages:
        storage.nbytes = allocated_bytes(storage.nbytes, hardware.device)


def footprints(
    ops: list[Op], planned_for: str, at_hand: torch.device | None
) -> dict[Call, Footprint]:
    calls = dict.fromkeys(op.call for op in ops if op.call)
    measured = probe(filter(can_probe, calls), at_hand) if at_hand else {}
    return {call: measured.get(call) or estimate_footprint(call, planned_for) for call in calls}
