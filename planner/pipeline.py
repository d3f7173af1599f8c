"""The stages of planning, in their order. `Plan.apply` is the last: it rewrites the model."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cost_models.hardware import Hardware
from passes.annotate import annotate
from passes.devices.host_memory import why_no_host_memory
from passes.emit import describe_layout, name_decisions, name_losses, name_regions, name_states
from passes.introspect.modules import present_modes
from passes.ir import Progress
from passes.ir.actions import OFFLOAD
from passes.ir.errors import PlannerError
from passes.ir.graph import Trace, ops_of
from passes.ir.regions import IllegalRegion, Regions
from passes.ir.states import GRADIENTS, OPTIMIZER_STATE, OUTPUT, WEIGHTS
from passes.lower import Setting
from passes.lower.pins import resolve_pins
from passes.lower.states import state_nodes
from passes.probe import cost_model_for
from passes.rewrite import plans_lifted
from passes.runtime.coverage import covered
from passes.runtime.homes import on_several_streams
from passes.simulate import Solution
from passes.solve.regions import RegionSearch, Retracer
from passes.step.optimizers import checked_optimizers
from passes.step.workload import Workload
from passes.trace import trace_step
from passes.trace.optimizer import describe_update, memory_of_update

from .assumptions import check_states_can_leave, permissions
from .hardware import check_is_plausible, load_hardware
from .options import Options
from .plan import Plan
from .report.advice import WayOut, advice, breakdown, refusal


def capture(workload: Workload, options: Options, progress: Progress) -> Setting:
    """Trace the step into a graph, and annotate that with costs."""
    device, optimizers = workload.device, checked_optimizers(options.optimizer)
    hardware = load_hardware(options.hardware, device)
    allowed, host_budget = permissions(options, hardware, device)
    if options.offload_states:
        check_states_can_leave(workload, options, hardware)
    trace = annotated_trace(workload, hardware, progress)
    check_is_plausible(hardware, trace)
    update = memory_of_update(optimizers, trace, workload, hardware)
    outputs = frozenset([OUTPUT] if OFFLOAD in allowed and not why_no_host_memory() else [])
    setting = Setting(trace, hardware, update, allowed, host_budget, {}, outputs)
    if options.offload_states:
        setting = freeing_states(setting, workload, options)
    states = [s.name for s in state_nodes(trace, hardware, setting.update, setting.movable, {})]
    return replace(setting, pins=resolve_pins(options.pin or {}, trace, allowed, states))


def annotated_trace(workload: Workload, hardware: Hardware, progress: Progress) -> Trace:
    device = workload.device
    with plans_lifted(workload.model), covered():
        trace = trace_step(workload, progress, None if hardware.kind is device.kind else hardware)
    progress("Measuring kernels", 0, 1)
    on_meta = any(parameter.is_meta for parameter in workload.model.parameters())
    model = cost_model_for(trace.graph, hardware, None if on_meta else device, workload.spare_bytes)
    annotate(trace.graph, model, hardware.kind)
    return trace


def search_for(workload: Workload, options: Options, progress: Progress) -> RegionSearch:
    """It traces again if it needs module regions, in the modes that hold now."""
    setting, as_before = capture(workload, options, progress), present_modes(workload.model)
    workload = replace(
        workload, replaces_checkpointing=setting.trace.replaces_checkpointing, is_apart=True
    )

    def retrace(regions: Regions) -> Trace:
        try:
            with as_before():
                return annotated_trace(
                    replace(workload, regions=regions), setting.hardware, progress
                )
        except PlannerError as error:
            why = f"the step then fails: {error.__cause__ or error}".partition("\n")[0]
            raise IllegalRegion(dict.fromkeys(regions, why)) from error

    retracer = Retracer(setting.trace, retrace)
    return RegionSearch(
        setting, options.time_limit, progress, retracer, options.regions == "modules"
    )


def freeing_states(setting: Setting, workload: Workload, options: Options) -> Setting:
    optimizers = checked_optimizers(options.optimizer)
    for op in (op for op in ops_of(setting.trace.graph) if op.side_stream):
        raise on_several_streams(op.scope)
    return replace(
        setting,
        movable=setting.movable | {WEIGHTS, GRADIENTS, OPTIMIZER_STATE},
        update=describe_update(optimizers, setting.optimizer, workload, setting.hardware),
        accumulates=workload.grad_accumulation,
    )


def solve(
    search: RegionSearch, budget_bytes: int | None, ways_out: Callable[[bool], list[WayOut]]
) -> Solution:
    """Lower the graph, solve, and simulate the answer. With no budget, for the least peak.

    `ways_out` is for a refusal. It is told whether the states alone are over the budget.
    """
    is_hopeless = budget_bytes is not None and budget_bytes < search.resident_bytes
    if budget_bytes is None:
        solution = search.lowest
    else:
        solution = search.quick if is_hopeless else search.fastest(budget_bytes)
    if budget_bytes is not None and solution.peak > budget_bytes:
        setting = search.setting_with(solution.lowered.trace.regions)
        notes = [*search.notes, *advice(search.setting, solution, search.baseline)]
        raise refusal(budget_bytes, solution, setting, notes, ways_out(is_hopeless), is_hopeless)
    if solution.host_bytes > (search.setting.host_budget or math.inf):
        raise PlannerError("What is pinned to offload exceeds host_budget. Pin less.")
    return solution


def emit(workload: Workload, search: RegionSearch, solution: Solution, **fields: Any) -> Plan:
    """Name the solver's choices."""
    regions, baseline = solution.lowered.trace.regions, search.baseline
    setting, modules_only = search.setting_with(regions), bool(fields["assumptions"].regions)
    decisions = name_regions(search.offers, regions, modules_only)
    notes = [*setting.trace.notes, *fields.pop("notes")]
    if modules_only:
        notes += search.notes
    else:
        decisions += name_decisions(solution)
        decisions += name_losses(setting.trace, solution.lowered.trace.slices)
        decisions += name_states(solution, setting) if solution.lowered.states else []
        notes += advice(search.setting, solution, baseline)
    layout = describe_layout(workload, decisions, solution)
    every_block = search.every_block
    return Plan(
        predicted_peak_bytes=solution.peak,
        baseline_peak_bytes=baseline.peak,
        predicted_overhead=round(solution.overhead, 5),
        solver_gap=round(solution.gap, 3),
        peak_breakdown=breakdown(solution),
        checkpointing_peak_bytes=every_block and every_block[0],
        checkpointing_overhead=every_block and round(every_block[1], 5),
        notes=tuple(notes),
        decisions=tuple(decisions),
        layout=layout.model_copy(update={"unneeded": (), "writers": (), "roomy": ()})
        if modules_only
        else layout,
        **fields,
    )
