"""The command line. Heavy imports wait until the arguments are known to be good."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from passes.errors import BudgetError, PlannerError

from .budget import parse_budget
from .model_file import load_model_file, users_line

PLANNED, OVER_BUDGET, BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return _plan(arguments)
    except PlannerError as error:
        from .summary import printable

        line = users_line(error, arguments.model)
        print(printable(f"error: {error}" + (f"\n  {line}" if line else "")), file=sys.stderr)
        return OVER_BUDGET if isinstance(error, BudgetError) else BAD_INPUT


def _plan(arguments: argparse.Namespace) -> int:
    parse_budget(arguments.budget)
    from .planning import optimize

    step = load_model_file(arguments.model)
    if arguments.optimizer:
        step["optimizer"] = arguments.optimizer
    plan = optimize(
        **step,
        budget=arguments.budget,
        grad_accumulation=arguments.grad_accumulation,
        hardware=arguments.hardware,
        offload=not arguments.no_offload,
        recompute=not arguments.no_recompute,
        offload_dir=arguments.offload_dir,
        time_limit=arguments.time_limit,
    )
    print(plan)
    if arguments.output:
        plan.save(arguments.output)
    return PLANNED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m planner",
        description="Plan a training step to fit a memory budget.",
        epilog="Exit status: 0 planned, 1 the budget cannot be met, 2 bad input.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="a Python file that defines model and sample_input, or build()")
    add("--budget", required=True, help="such as 12GB, 12GiB, 60%%, min or auto")
    add("-o", "--output", metavar="PLAN", help="write the plan to this YAML file")
    add("--optimizer", help="adamw (the default), adam, sgd, sgd_momentum or none")
    add("--grad-accumulation", action="store_true", help="gradients are resident in forward")
    add("--hardware", help="a preset's name or a hardware file (default: the model's device)")
    add("--no-offload", action="store_true", help="never offload")
    add("--no-recompute", action="store_true", help="never recompute")
    add("--offload-dir", metavar="DIR", help="where a model on the CPU may offload to")
    add("--time-limit", type=float, default=30, metavar="SECONDS", help="for the solver")
    return parser
