"""What each command does. Each returns whether the budget is met."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from passes.actions.offload import Schedule
from passes.devices import device_at
from passes.ir.errors import BudgetError, PlannerError
from passes.ir.units import format_bytes
from passes.rewrite import check_match
from passes.step.optimizers import checked_optimizers
from passes.step.workload import Workload

from ..analysis import Analysis
from ..assumptions import options_assumed, workload_of
from ..batch_size import batch_size, largest_size, with_batch_size
from ..budget import Budget, parse_budget
from ..calibrate import calibrate_here
from ..hardware import preset_at_hand, presets, save_hardware
from ..measurement import Measurement
from ..options import Options, flags_given
from ..plan import Plan
from ..report.charts import Point
from ..report.terminal import ProgressLine, table
from .model_file import load_model_file
from .named_model import NamedModel
from .verify import verify

_LENGTH_STEP, _MOST_TOKENS = 256, 1 << 20


class _Answer:
    """What a command has to say, as text and as JSON."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.data: dict[str, Any] = {}
        self.is_met = True

    def add(self, text: str, **data: Any) -> None:
        self.texts.append(text)
        self.data.update(data)

    def add_plan(self, found: Plan) -> None:
        self.add(str(found), **found.model_dump(mode="json", exclude={"layout"}))

    def finish(self, as_json: bool) -> bool:
        text = json.dumps(self.data, indent=1) if as_json else "\n\n".join(self.texts)
        with suppress(BrokenPipeError):  # The reader, such as `head`, has seen enough.
            sys.stdout.write(text + "\n")
        return self.is_met


def plan(arguments: Namespace) -> bool:
    answer, budget = _Answer(), parse_budget(arguments.budget or "100%")
    # Whatever the user's code prints must not end up in the middle of our output.
    with redirect_stdout(sys.stderr):
        model, sample_input, defined, named = _load(arguments)
        options = Options(**defined | flags_given(arguments))
        workload = workload_of(model, sample_input, options)
        with _autocast(workload, arguments.autocast):
            if arguments.largest_batch:
                workload = _at_largest_batch(workload, options, budget, answer)
            if named and arguments.longest:
                workload = _at_longest(named, workload, options, budget, answer)
            analysis = Analysis(workload, options)
            try:
                found = analysis.plan_alone(budget)
            except BudgetError as refusal:
                if arguments.report:
                    analysis.report_refusal(arguments.report, refusal)
                raise
            if arguments.code:
                answer.add(found.code().rstrip(), code=found.code())
            elif arguments.budget:
                answer.add_plan(found)
            if arguments.output:
                found.save(arguments.output)
            if arguments.report:
                analysis.report(arguments.report, found)
            if arguments.sweep:
                _add_sweep(answer, analysis.sweep())
            if arguments.verify:
                _add_verification(answer, found, workload, options)
    return answer.finish(arguments.json)


def check(arguments: Namespace) -> bool:
    answer, saved, given = _Answer(), Plan.load(arguments.plan), flags_given(arguments)
    assumed = saved.assumptions
    if not ("hardware" in given or assumed.hardware in presets() or torch.cuda.is_available()):
        raise PlannerError(
            f"{arguments.plan} is for {assumed.hardware}. Give its file as --hardware."
        )
    with redirect_stdout(sys.stderr):
        model, sample_input, defined, _ = _load(arguments)
        defined |= options_assumed(assumed, defined.get("optimizer"))
        options = Options.of(
            defined | {"offload_dir": "."} | given
        )  # Pricing writes nothing there.
        workload = workload_of(model, sample_input, options)
        workload = replace(
            workload,
            no_grad_apart=saved.layout.no_grad_apart,
            replaces_checkpointing=saved.layout.replaces_checkpointing,
        )
        with _autocast(workload, assumed.autocast):
            try:
                check_match(saved, model)  # Before the trace, which takes longer.
                found = Analysis(workload, options).repriced(saved)
            except PlannerError as error:
                raise PlannerError(f"{arguments.plan}: {error}") from error.__cause__
            answer.add_plan(found)
            if arguments.output:
                found.save(arguments.output)
            _add_verdict(answer, found, saved, bool(arguments.output))
            if arguments.verify:
                found = found.model_copy(update={"offload_dir": given.get("offload_dir")})
                _add_verification(answer, found, workload, options)
    return answer.finish(arguments.json)


def calibrate(arguments: Namespace) -> bool:
    workload, device = None, device_at("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.model:
        model, sample_input, defined = load_model_file(arguments.model)
        workload = workload_of(model, sample_input, Options(**defined))
    with ProgressLine() as progress:
        folder = flags_given(arguments).get("offload_dir")
        hardware = calibrate_here(
            workload.device if workload else device, workload, folder, progress
        )
    save_hardware(hardware, arguments.output)
    print(f"Wrote {arguments.output}. Plan with --hardware {arguments.output}.")
    return True


def _load(arguments: Namespace) -> tuple[Any, Any, dict[str, Any], NamedModel | None]:
    path = Path(arguments.model)
    if path.is_dir() or not (path.exists() or path.suffix == ".py"):
        named = NamedModel(arguments)
        return named.model, named.batch(named.length), {"hardware": preset_at_hand()}, named
    for flag in ("length", "batch", "dtype", "lora", "quantize", "longest"):
        if getattr(arguments, flag, None):
            raise PlannerError(f"--{flag} is for a model by name. In a model file, build it so.")
    return *load_model_file(arguments.model), None


def _autocast(workload: Workload, dtype: str | None) -> AbstractContextManager[Any]:
    return (
        torch.autocast(workload.device.kind.name, getattr(torch, dtype)) if dtype else nullcontext()
    )


def _at_largest_batch(
    workload: Workload, options: Options, budget: Budget, answer: _Answer
) -> Workload:
    rows = _most(partial(with_batch_size, workload), batch_size(workload), options, budget)
    answer.add(f"The largest batch that fits has {rows} rows. Its plan:", largest_batch=rows)
    return with_batch_size(workload, max(1, rows))  # One row raises the BudgetError.


def _at_longest(
    named: NamedModel, workload: Workload, options: Options, budget: Budget, answer: _Answer
) -> Workload:
    limit = named.most_tokens or _MOST_TOKENS
    step = min(_LENGTH_STEP, max(1, limit // 16))

    def sized(steps: int) -> Workload:
        return replace(workload, kwargs=named.batch(steps * step))

    steps = _most(sized, max(1, named.length // step), options, budget, limit // step)
    text = f"The longest sequence that fits has {steps * step} tokens, in steps of {step}"
    if steps == limit // step:
        text += ", which is the most that the model takes"
    answer.add(f"{text}. Its plan:", longest=steps * step)
    return sized(max(1, steps))


def _most(
    sized: Callable[[int], Workload],
    start: int,
    options: Options,
    budget: Budget,
    limit: int = 1 << 20,
) -> int:
    if budget.kind in ("share", "min"):
        raise PlannerError("--largest-batch and --longest need a budget in bytes, or auto.")

    def least_peak(size: int) -> int:
        return Analysis(sized(size), options).search.lowest.peak

    nbytes = int(budget.amount) or Analysis(sized(start), options).room.auto_bytes
    return largest_size(least_peak, nbytes, start, limit)


def _add_sweep(answer: _Answer, curve: list[Point]) -> None:
    rows = [
        [format_bytes(peak), f"{peak / curve[0].peak_bytes:.0%}", f"{overhead:+.1%}"]
        for peak, overhead in curve
    ]
    text = table([["Predicted peak", "Of unplanned", "Predicted time"], *rows], right=(0, 1, 2))
    answer.add(text, sweep=[{"peak_bytes": peak, "overhead": cost} for peak, cost in curve])


def _add_verdict(answer: _Answer, found: Plan, saved: Plan, is_written: bool) -> None:
    excess = (found.predicted_peak_bytes or 0) - found.budget_bytes
    offloaded = sum(d.size_bytes for d in found.decisions if d.action == "offload")
    host = found.assumptions.host_budget_bytes
    if excess > 0:
        fault = f"The plan is {format_bytes(excess)} over its budget."
    elif host is not None and offloaded > host:
        fault = f"The plan offloads {format_bytes(offloaded - host)} more than its host budget."
    elif _schedule(found) != _schedule(saved) and not is_written:
        fault = "The plan fits once its schedule of copies follows the edits: write it out with -o."
    else:
        fault = None
    answer.add(fault or "The plan is within its budget.", within_budget=not fault)
    answer.is_met = not fault


def _schedule(of: Plan) -> object:
    return Schedule.of(of).model_dump(exclude={"window_bytes"})


def _timing(measured: Measurement) -> str:
    return f"{measured.step_seconds:.3f} s, at worst {measured.slowest_seconds:.3f} s"


def _add_verification(answer: _Answer, found: Plan, workload: Workload, options: Options) -> None:
    result = verify(found, workload, checked_optimizers(options.optimizer))
    planned, plain = result.planned, result.unplanned
    rows = [
        ["", "Predicted", "Measured"],
        ["Peak", format_bytes(found.predicted_peak_bytes or 0), format_bytes(planned.peak_bytes)],
        ["Step", "", _timing(planned)],
    ]
    if plain:
        extra = planned.step_seconds / plain.step_seconds - 1
        rows += [
            [
                "Unplanned peak",
                format_bytes(found.baseline_peak_bytes or 0),
                format_bytes(plain.peak_bytes),
            ],
            ["Unplanned step", "", _timing(plain)],
            ["Extra time", f"{found.predicted_overhead:+.1%}", f"{extra:+.1%}"],
        ]
    equality = {
        True: "Results equal the unplanned model's, bit for bit.",
        False: "Results DIFFER from the unplanned model's. On a GPU, first check that two "
        "unplanned runs agree: see torch.use_deterministic_algorithms.",
        None: "The unplanned model does not fit, so results were not compared.",
    }[result.equal]
    fit = "The peak is within the budget." if result.fits else "The peak is OVER the budget."
    if plain and abs(planned.step_seconds - plain.step_seconds) < max(
        each.slowest_seconds - each.step_seconds for each in (planned, plain)
    ):
        equality += " The times differ by less than their spread."
    answer.add(f"{table(rows, right=(1, 2))}\n\n{fit} {equality}", verification=asdict(result))
    if not result.fits or result.equal is False:
        answer.is_met = False
