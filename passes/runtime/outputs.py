"""Send what a model returns to the host, where the loop may go on holding and reading it."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..devices.base import Device
from ..introspect.tensors import find_tensors, storages_of, tensors_of_batch
from ..ir import PathLike
from ..ir.names import node_name, numbered
from ..ir.plan import PlanData
from ..ir.states import OUTPUT
from ..torch_compat.modes import Unobserved
from ..torch_compat.tensors import base_of
from .homes import Homes

_SMALL = 16


@dataclass
class Pool:
    homes: Homes
    largest: int = 0


class Outputs:
    def __init__(
        self,
        plan: PlanData,
        device: Device,
        directory: PathLike | None,
        pools: dict[tuple[Device, str], Pool],
    ) -> None:
        sent = [decision.node for decision in plan.outputs if decision.action == "offload"]
        for node in (node for node in sent if (device, node) not in pools):
            pools[device, node] = Pool(Homes(device, directory))
        self._pools = {node: pools[device, node] for node in sent}
        self._planned = {decision.node: decision.size_bytes for decision in plan.outputs}

    def send(self, output: Any, inputs: Any) -> None:
        if not self._pools:
            return
        with Unobserved():
            given = {s for tensor in tensors_of_batch(inputs) for s in storages_of(tensor)}
            for count, tensor in enumerate(find_tensors(output), 1):
                name = node_name("", numbered(OUTPUT, count, "#"))
                pool, is_weight = self._pools.get(name), isinstance(base_of(tensor), nn.Parameter)
                if is_weight or not (pool and pool.homes.can_move(tensor)):
                    continue
                storage = tensor.untyped_storage()
                # Generation makes many small ones, and NumPy may have been given this one.
                is_small = (
                    not torch.is_grad_enabled() and _SMALL * tensor.nbytes < self._planned[name]
                )
                if storage.resizable() and storage not in given and not is_small:
                    if storage.nbytes() > pool.largest or pool.homes.process != os.getpid():
                        pool.largest = storage.nbytes()
                        pool.homes.start_afresh()
                    pool.homes.send(storage)
