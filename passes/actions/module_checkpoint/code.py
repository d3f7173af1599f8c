"""A plan of module regions, as a function that needs nothing but torch."""

import pprint
import textwrap

from ...ir.actions import KEEP
from ...ir.errors import PlannerError
from ...ir.plan import PlanData
from ...ir.units import format_bytes
from .nodes import is_region, regions_in

_TEMPLATE = '''\
import functools

import torch
from torch.utils.checkpoint import checkpoint


def apply(model):
    """Checkpoint the modules of a plan for a budget of {budget}. It changes the model in place."""

    def checkpointed(forward, /, *args, **kwargs):
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
{offloaded}
{loops}
    return model
'''
_OFFLOADED = """
    def offloaded(forward, /, *args, **kwargs):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return checkpointed(forward, *args, **kwargs)
"""
_LOOP = """\
    for path in {paths}:
        module = model.get_submodule(path)
        module.forward = functools.partial({wrapper}, module.forward)"""


def as_code(plan: PlanData) -> str:
    regions, others = regions_in(plan), (d for d in plan.decisions if not is_region(d.node))
    if any(each.action != KEEP.word for each in others) or plan.layout.replaces_checkpointing:
        raise PlannerError(
            "This plan does more than checkpoint whole modules, which stock torch cannot. "
            "Plan again with regions='modules' (--regions modules)."
        )
    loops = []
    for wrapper, offloads in (("checkpointed", False), ("offloaded", True)):
        if paths := [path for path, own in regions.items() if own == offloads]:
            listed = textwrap.indent(pprint.pformat(paths, width=82, compact=True), " " * 16)
            loops.append(_LOOP.format(paths=listed.lstrip(), wrapper=wrapper))
    offloaded = _OFFLOADED if any(regions.values()) else ""
    code = _TEMPLATE.format(
        budget=format_bytes(plan.budget_bytes), offloaded=offloaded, loops="\n".join(loops)
    )
    return code if offloaded else code.replace("import torch\n", "", 1)
