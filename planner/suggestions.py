"""For a refusal: what else the user could change, and the least budget that each change reaches."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from passes.actions.module_checkpoint.search import ModuleSearch
from passes.actions.rows import ROWS
from passes.actions.states.optimizer import offloading_states
from passes.devices.host_memory import why_no_host_memory
from passes.ir import Progress
from passes.ir.errors import PlannerError
from passes.step.optimizers import checked_optimizers
from passes.step.workload import Workload

from .batch_size import batch_size, with_batch_size
from .options import Options
from .pipeline import search_for
from .refusal import Suggestion

# Up to this many ops, a full search for each takes a few seconds.
_SHORT_STEP = 3000


def suggestions(
    search: ModuleSearch,
    workload: Workload,
    options: Options,
    progress: Progress,
    is_hopeless: bool,
) -> Iterator[Suggestion]:
    """If `is_hopeless`, the states alone are too large, and the refusal is to come quickly."""
    workload = replace(workload, is_apart=True)
    is_short = len(search.space.trace.graph.nodes) <= _SHORT_STEP

    def least(other: ModuleSearch) -> int:
        return (other.lowest if is_short and not is_hopeless else other.quick).peak

    if options.exact and options.regions != "modules" and not is_hopeless:
        tiling = replace(search.space, options={**search.space.options, ROWS: True})
        if len(ROWS.variants(tiling, search.baseline)) > len(
            ROWS.variants(search.space, search.baseline)
        ):
            yield Suggestion("exact=False (--inexact)", search.varied(tiling).lowest.peak)
    may_leave = not (why_no_host_memory() or options.regions == "modules")
    if may_leave and not options.offload_states:
        folder = " and an offload_dir" if search.space.hardware.kind.is_host else ""
        with suppress(PlannerError):  # Its optimizer cannot be followed that closely.
            optimizers = checked_optimizers(options.optimizer)
            other = search.varied(offloading_states(search.space, workload, optimizers))
            yield Suggestion(
                f"offload_states=True{folder} (--offload-states)",
                (other.quick if is_hopeless else other.lowest).peak,
            )
    if search.space.trace.compiled_calls:  # Each of the others would have to be compiled.
        return
    with suppress(PlannerError):
        if (rows := batch_size(workload) // 2) and not is_hopeless:
            halved = replace(with_batch_size(workload, rows), grad_accumulation=True)
            change = f"a batch of {rows} and gradient accumulation"
            yield Suggestion(change, least(search_for(halved, options, progress)))
    is_wide = any(p.dtype is torch.float32 for p in workload.model.parameters())
    if is_wide and not workload.parallelism and (is_short or not is_hopeless):
        with suppress(PlannerError):
            narrow = search_for(replace(workload, dtype=torch.bfloat16), options, progress)
            yield Suggestion("the model and its inputs in bfloat16", least(narrow))
