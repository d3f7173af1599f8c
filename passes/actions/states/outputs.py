"""Send what a model returns to the host, where the loop may go on holding and reading it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...devices.base import Device
from ...devices.extents import HostIsFull
from ...introspect.tensors import all_storages, find_tensors, tensors_of_batch
from ...ir.actions import Resources
from ...ir.plan import PlanData
from ...torch_compat.modes import Unobserved
from ...torch_compat.tensors import base_of
from ..host import host_budget_of
from .host_storage import HostPool
from .nodes import offloaded_in, output_node

_SMALL = 16


@dataclass
class Pool:
    host_pool: HostPool
    largest: int = 0


class Outputs:
    def __init__(self, plan: PlanData, device: Device, resources: Resources) -> None:
        self._planned = offloaded_in(plan, outputs=True)
        pools = resources.shared.setdefault(Pool, {})
        for node in (node for node in self._planned if (device, node) not in pools):
            pools[device, node] = Pool(
                HostPool(device, resources.offload_dir, host_budget_of(plan, resources))
            )
        self._pools: dict[str, Pool] = {node: pools[device, node] for node in self._planned}

    def send(self, output: Any, inputs: Any) -> None:
        if not self._pools:
            return
        with Unobserved():
            given = set(all_storages(tensors_of_batch(inputs)))
            for count, tensor in enumerate(find_tensors(output), 1):
                name = output_node(count)
                pool, is_weight = self._pools.get(name), isinstance(base_of(tensor), nn.Parameter)
                if is_weight or not (pool and pool.host_pool.can_move(tensor)):
                    continue
                storage = tensor.untyped_storage()
                # Generation makes many small ones, and NumPy may have been given this one.
                is_small = (
                    not torch.is_grad_enabled() and _SMALL * tensor.nbytes < self._planned[name]
                )
                if storage.resizable() and storage not in given and not is_small:
                    if storage.nbytes() > pool.largest or pool.host_pool.process != os.getpid():
                        pool.largest = storage.nbytes()
                        pool.host_pool.release_unused()
                    with suppress(HostIsFull):
                        pool.host_pool.send(storage)
