"""Send what a model returns to the host, where the loop may go on holding and reading it."""

import os
from typing import Any

import torch
from torch import nn

from ..ir import PathLike
from ..ir.names import node_name, numbered
from ..ir.plan import PlanData
from ..ir.states import OUTPUT
from ..torch.devices.base import Device
from ..torch.homes import Homes
from ..torch.modes import Unobserved
from ..torch.tensors import base_of, find_tensors, storages_of, tensors_of_batch

_SMALL = 16


class Outputs:
    def __init__(self, plan: PlanData, device: Device, directory: PathLike | None) -> None:
        self._homes = {
            d.node: Homes(device, directory) for d in plan.outputs if d.action == "offload"
        }
        self._planned = {decision.node: decision.size_bytes for decision in plan.outputs}
        self._largest = dict.fromkeys(self._homes, 0)

    def send(self, output: Any, inputs: Any) -> None:
        if not self._homes:
            return
        with Unobserved():
            given = {s for tensor in tensors_of_batch(inputs) for s in storages_of(tensor)}
            for count, tensor in enumerate(find_tensors(output), 1):
                name = node_name("", numbered(OUTPUT, count, "#"))
                homes = self._homes.get(name)
                if not (homes and homes.can_move(tensor)) or isinstance(
                    base_of(tensor), nn.Parameter
                ):
                    continue
                storage = tensor.untyped_storage()
                # Generation makes many small ones, and NumPy may have been given this one.
                is_small = (
                    not torch.is_grad_enabled() and _SMALL * tensor.nbytes < self._planned[name]
                )
                if storage.resizable() and storage not in given and not is_small:
                    if storage.nbytes() > self._largest[name] or homes.process != os.getpid():
                        self._largest[name] = storage.nbytes()
                        homes.start_afresh()
                    homes.send(storage)
