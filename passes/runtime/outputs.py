"""Send what a model returns to the host, where the loop may go on holding and reading it."""

import os
from typing import Any

from ..ir import PathLike
from ..ir.names import node_name, numbered
from ..ir.plan import PlanData
from ..ir.states import OUTPUT
from ..torch.devices.base import Device
from ..torch.homes import Homes
from ..torch.modes import Unobserved
from ..torch.tensors import find_tensors


class Outputs:
    def __init__(self, plan: PlanData, device: Device, directory: PathLike | None) -> None:
        self._homes = {
            d.node: Homes(device, directory) for d in plan.outputs if d.action == "offload"
        }
        self._largest = dict.fromkeys(self._homes, 0)

    def send(self, output: Any) -> None:
        with Unobserved():
            for count, tensor in enumerate(find_tensors(output) if self._homes else (), 1):
                name = node_name("", numbered(OUTPUT, count, "#"))
                homes = self._homes.get(name)
                # Otherwise it is a weight or an input, or is shared with NumPy.
                if homes and homes.can_move(tensor) and tensor.grad_fn is not None:
                    storage = tensor.untyped_storage()
                    if storage.nbytes() > self._largest[name] or homes.process != os.getpid():
                        self._largest[name] = storage.nbytes()
                        homes.start_afresh()
                    if storage.resizable():
                        homes.send(storage)
