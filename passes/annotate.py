"""Put FLOPs, time and scratch memory on every op of a traced step."""

from __future__ import annotations

import torch

from cost_models.flops import flops
from cost_models.hardware import Hardware
from cost_models.memory import allocated_bytes, scratch_margin
from cost_models.timing import op_seconds

from .probe import can_probe, probe_scratch
from .step import Step


def annotate(step: Step, hardware: Hardware, device: torch.device | None) -> None:
    """`device` is where small calls may be run to measure their scratch; None if not at hand."""
    ops = step.ops
    calls = dict.fromkeys(op.call for op in ops if op.call)
    measured = probe_scratch(filter(can_probe, calls), device) if device else {}
    costs = {
        call: (flops(call), op_seconds(call, hardware), measured.get(call, scratch_margin(call)))
        for call in calls
    }
    for op in ops:
        if op.call:
            op.flops, op.seconds, op.scratch_bytes = costs[op.call]
    for storage in step.storages:
        storage.nbytes = allocated_bytes(storage.nbytes, hardware.device)
