"""Module regions: stock `checkpoint` around each call of a module, which runs its Python twice.

A plan names one `path:module_call`. Its action is `checkpoint`, or `offload` if the module's inputs
also wait on the host.
"""

from collections.abc import Container, Mapping

from torch import nn

from ...introspect.modules import module_paths, unwrapped
from ...ir.actions import KEEP
from ...ir.names import split_name
from ...ir.plan import PlanData
from ...patches import Slot
from ...torch_compat.modules import compiled_slot, forward_slot

MODULE_CALL = "module_call"

Regions = Mapping[str, bool]
"""By path, whether its inputs are offloaded."""


def is_region(node: str) -> bool:
    return split_name(node)[1] == MODULE_CALL


WORDS: Mapping[bool | None, str] = {True: "offload", False: "checkpoint", None: KEEP.word}
"""By a module's value in `Regions`."""


def regions_in(plan: PlanData) -> dict[str, bool]:
    chosen = (d for d in plan.decisions if is_region(d.node) and d.action != KEEP.word)
    return {d.module: d.action == WORDS[True] for d in chosen}


def region_slots(model: nn.Module, paths: Container[str]) -> dict[str, tuple[nn.Module, Slot]]:
    """A region is inside its module's hooks, and outside its compiled code."""
    known = module_paths(model)
    found: dict[str, tuple[nn.Module, Slot]] = {}
    for module in model.modules():
        path = known[id(inner := unwrapped(module))]
        compiled = path in paths and path not in found and compiled_slot(module)
        if compiled:
            found[path] = inner, compiled[0]
        elif path in paths and module is inner:
            found.setdefault(path, (module, forward_slot(module)))
    return found
