"""The stages of planning, in their order. `Plan.apply` is the last: it rewrites the model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cost_models.hardware import Hardware
from passes.actions import REGISTRY
from passes.actions.module_checkpoint import MODULE_CHECKPOINT
from passes.actions.module_checkpoint.nodes import Regions
from passes.actions.module_checkpoint.search import ModuleSearch, Retracer
from passes.actions.rows import ROWS
from passes.actions.states import STATES
from passes.actions.states.optimizer import check_states_can_leave, offloading_states
from passes.annotate import annotate
from passes.emit import describe_solution, layout_of_the_model
from passes.introspect.modules import present_modes
from passes.introspect.tensors import tensors_of_batch
from passes.ir import Progress
from passes.ir.errors import IllegalTransform, PlannerError
from passes.ir.graph import Trace
from passes.ir.transforms import Transform
from passes.ir.units import format_rounded_up
from passes.lower import SearchSpace
from passes.lower.pins import resolve_pins
from passes.probe import cost_model_for
from passes.rewrite import plans_lifted
from passes.runtime.coverage import covered
from passes.simulate import Solution
from passes.step.optimizers import checked_optimizers
from passes.step.workload import Workload
from passes.trace import trace_step
from passes.trace.optimizer import all_optimizers, memory_of_update, size_updates

from .assumptions import permissions
from .hardware import check_is_plausible, load_hardware
from .options import Options
from .plan import Plan
from .refusal import Suggestion, refusal
from .report.advice import advice, breakdown


def capture(
    workload: Workload, options: Options, progress: Progress, like: SearchSpace | None = None
) -> SearchSpace:
    """Trace the step into a graph, and annotate that with costs.

    `like` is the same step on a larger batch, whose plan still holds.
    """
    device, optimizers = workload.device, checked_optimizers(options.optimizer)
    hardware = load_hardware(options.hardware, device)
    allowed, host_budget = permissions(options, hardware, device)
    if options.offload_states:
        check_states_can_leave(workload, hardware, options.offload_dir)
    trace = annotated_trace(workload, hardware, progress, {}, not options.exact)
    check_is_plausible(hardware, trace)
    is_apart = options.offload_states or trace.sparse_rows or trace.updates
    if like and like.trace.trained == trace.trained and not is_apart:
        update = like.optimizer
    else:
        update = memory_of_update(optimizers, trace, workload, hardware)
    space = SearchSpace(trace, hardware, update, REGISTRY, allowed, host_budget)
    space = replace(space, options={ROWS: not options.exact})
    if options.offload_states:
        space = offloading_states(space, workload, all_optimizers(optimizers, trace, workload))
    return replace(space, pins=resolve_pins(options.pin or {}, space))


def annotated_trace(
    workload: Workload,
    hardware: Hardware,
    progress: Progress,
    in_place: Mapping[Transform, Any],
    may_tile: bool,
) -> Trace:
    """`in_place` has the transforms that the step is to run with, and their variants."""
    device = workload.device
    absent = None if hardware.kind is device.kind else hardware
    transforms = {transform: in_place.get(transform) for transform in REGISTRY.transforms}
    with plans_lifted(workload.model), covered():
        trace = trace_step(workload, progress, absent, transforms)
    progress("Measuring kernels", 0, 1)
    on_meta = any(parameter.is_meta for parameter in workload.model.parameters())
    resident = *workload.model.parameters(), *tensors_of_batch((workload.args, workload.kwargs))
    smaller = ROWS.smaller_calls(trace, hardware, may_tile)
    model = cost_model_for(trace.graph, hardware, None if on_meta else device, resident, smaller)
    size_updates(trace, workload, hardware)
    annotate(trace.graph, model, hardware.kind)
    return trace


def search_for(
    workload: Workload, options: Options, progress: Progress, like: SearchSpace | None = None
) -> ModuleSearch:
    """It traces again if it needs module regions, in the modes that hold now."""
    space, as_before = capture(workload, options, progress, like), present_modes(workload.model)
    workload = replace(
        workload, replaces_checkpointing=space.trace.replaces_checkpointing, is_apart=True
    )

    def retrace(regions: Regions) -> Trace:
        try:
            with as_before():
                in_place: dict[Transform, Any] = {MODULE_CHECKPOINT: regions}
                return annotated_trace(
                    workload, space.hardware, progress, in_place, not options.exact
                )
        except PlannerError as error:
            why = f"the step then fails: {error.__cause__ or error}".partition("\n")[0]
            raise IllegalTransform(dict.fromkeys(regions, why)) from error

    retracer = Retracer(space.trace, retrace)
    return ModuleSearch(space, options.time_limit, progress, retracer, options.regions == "modules")


def solve(
    search: ModuleSearch, budget_bytes: int | None, suggestions: Callable[[bool], list[Suggestion]]
) -> Solution:
    """Lower the graph, solve, and simulate the answer. With no budget, for the least peak.

    `suggestions` is for a refusal. It is told whether the states alone are over the budget.
    """
    is_hopeless = budget_bytes is not None and budget_bytes < _resident_bytes(search)
    if budget_bytes is None:
        solution = search.lowest
    else:
        solution = search.quick if is_hopeless else search.fastest(budget_bytes)
    if budget_bytes is not None and solution.peak > budget_bytes:
        space = search.space_of(solution)
        notes = [*search.notes, *advice(search.space, solution, search.baseline)]
        host = None if is_hopeless else search.least_host_budget(budget_bytes)
        ways_out = suggestions(is_hopeless)
        raise refusal(budget_bytes, solution, space, notes, ways_out, is_hopeless, host)
    if solution.host_bytes > (search.space.host_budget or math.inf):
        raise PlannerError(
            f"What `pin` sends to the host takes {format_rounded_up(solution.host_bytes)}, "
            "more than host_budget. Raise that, or pin less."
        )
    return solution


def _resident_bytes(search: ModuleSearch) -> int:
    """What outlives a step, and may not leave the device."""
    may_leave = STATES.options_in(search.space).update
    kinds = () if may_leave else ("parameters", "optimizer state")
    return sum(int(search.baseline.lowered.fixed.get(kind, [0])[-1]) for kind in kinds)


def emit(workload: Workload, search: ModuleSearch, solution: Solution, **fields: Any) -> Plan:
    """Name the solver's choices."""
    space, baseline = search.space_of(solution), search.baseline
    only = MODULE_CHECKPOINT if fields["assumptions"].regions else None
    fields |= describe_solution(solution, space, layout_of_the_model(workload), only)
    notes = [*space.trace.notes, *fields.pop("notes")]
    notes += search.notes if only else advice(search.space, solution, baseline)
    every_block = search.every_block
    return Plan(
        baseline_peak_bytes=baseline.peak,
        solver_gap=round(solution.gap, 3),
        peak_breakdown=breakdown(solution),
        checkpointing_peak_bytes=every_block and every_block[0],
        checkpointing_overhead=every_block and round(every_block[1], 5),
        notes=tuple(notes),
        **fields,
    )
