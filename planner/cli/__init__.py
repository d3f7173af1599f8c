"""The command line. Heavy imports wait until the arguments are known to be good."""

import argparse
import io
import sys
from collections.abc import Sequence

from passes.ir.errors import BudgetError, PlannerError

from ..budget import parse_budget
from ..options import TRAINERS_OPTIONS, add_flags

_OVER_BUDGET, _BAD_INPUT = 1, 2

_FILE_HELP = "a Python file that defines model and sample_input, or build()"
_MODEL_HELP = f"{_FILE_HELP}; or a name on the Hugging Face hub, or a folder with a config.json"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words and words[0] in _SUBCOMMANDS else "plan"
    if command == "run":
        return _run(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names need not be in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    if "--budget" in words[:-1]:  # So that `-1GB` is refused as a budget, not as an option.
        at = words.index("--budget")
        words[at : at + 2] = ["=".join(words[at : at + 2])]
    parser = _SUBCOMMANDS.get(command, _plan_parser)()
    arguments = parser.parse_args(words)
    if command == "plan" and arguments.budget is None:
        needs_one = arguments.output or arguments.largest_batch or arguments.verify
        needs_one = needs_one or arguments.longest or arguments.code
        if needs_one or not arguments.sweep:
            parser.error("--budget is required, except with --sweep alone")
    try:
        if getattr(arguments, "budget", None) is not None:
            parse_budget(arguments.budget)
        from . import commands

        return 0 if getattr(commands, command)(arguments) else _OVER_BUDGET
    except PlannerError as error:
        return _failed(error, arguments.model)


def _failed(error: PlannerError, model: str | None) -> int:
    from ..report.terminal import printable
    from .model_file import users_line

    line = users_line(error, model) if model else None
    print(printable(f"error: {error}" + (f"\n  {line}" if line else "")), file=sys.stderr)
    return _OVER_BUDGET if isinstance(error, BudgetError) else _BAD_INPUT


def _run(words: list[str]) -> int:
    from . import run

    parser = _run_parser()
    arguments = parser.parse_args(words)
    if not (command := arguments.command[arguments.command[:1] == ["--"] :]):
        parser.error("name a script, or a module after -m")
    arguments.script, *rest = command
    flags = [word for word in words[: -len(command)] if word not in ("-m", "--")]
    arguments.budget += "B" * arguments.budget.isdecimal()  # Job scripts compute it, in bytes.
    try:
        parse_budget(arguments.budget)
        launch = run.prepare(arguments, flags)
    except PlannerError as error:
        return _failed(error, None)
    run.run(launch, arguments.script, arguments.is_a_module, rest)
    return 0


def _parser(command: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m planner {command}".strip(),
        description=description,
        epilog=epilog,
        allow_abbrev=False,
    )


def _plan_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "",
        "Plan a training step to fit a memory budget.",
        f"Other commands: {', '.join(_SUBCOMMANDS)}. "
        "Exit status: 0 planned, 1 the budget cannot be met, 2 bad input.",
    )
    add = parser.add_argument
    add("model", help=_MODEL_HELP)
    add("--budget", help="such as 12GB, 12GiB, 60%%, min or auto")
    add("-o", "--output", metavar="PLAN", help="write the plan to this YAML file")
    add_flags(parser)
    add("--autocast", choices=["bfloat16", "float16"], help="the step runs under autocast")
    add("--report", metavar="HTML", help="write a page that explains the plan")
    add("--sweep", action="store_true", help="show what other budgets would cost")
    search = parser.add_mutually_exclusive_group().add_argument
    search("--largest-batch", action="store_true", help="plan for the most rows that fit")
    search("--longest", action="store_true", help="plan for the longest sequence that fits")
    add("--code", action="store_true", help="print the plan as stock torch, with --regions modules")
    _add_shared_options(parser)
    return parser


def _check_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "check",
        "Price a saved plan again, with any edits.",
        "Exit status: 0 within its budget, 1 over it, 2 bad input.",
    )
    add = parser.add_argument
    add("model", help=_MODEL_HELP)
    add("plan", help="the plan's YAML file")
    add("-o", "--output", metavar="PLAN", help="write it with fresh predictions")
    add_flags(parser, "hardware", "offload_dir")
    _add_shared_options(parser)
    return parser


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--verify", action="store_true", help="run real steps, with and without the plan")
    add("--json", action="store_true", help="print JSON instead of tables")
    add = parser.add_argument_group("for a model by name").add_argument
    add("--length", type=_count, metavar="TOKENS", help="default: 2048, or the model's most")
    add("--batch", type=_count, metavar="ROWS", help="default: 1")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the config's")
    add("--lora", type=_count, metavar="RANK", help="train adapters on all linear layers")
    add("--quantize", choices=["nf4"], help="hold the frozen weights in 4 bits")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and 0 < int(text) <= 1 << 24):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {1 << 24}")
    return int(text)


def _calibrate_parser() -> argparse.ArgumentParser:
    parser = _parser("calibrate", "Time this machine, and write a hardware file for --hardware.")
    add = parser.add_argument
    add("model", nargs="?", help=f"{_FILE_HELP}; each of its ops is then timed too")
    add("-o", "--output", metavar="FILE", required=True, help="the hardware file to write")
    add_flags(parser, "offload_dir")
    return parser


def _run_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "run",
        "Run a script as Python would, with each transformers, TRL or Lightning trainer that it "
        "starts under the budget.",
        "The exit status is the script's.",
    )
    add = parser.add_argument
    add("--budget", required=True, help="such as 12GB, 12GiB, 60%%, min or auto")
    add_flags(parser, *TRAINERS_OPTIONS)
    add("-m", dest="is_a_module", action="store_true", help="the script is a module's name")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="with its own arguments")
    return parser


_SUBCOMMANDS = {"run": _run_parser, "check": _check_parser, "calibrate": _calibrate_parser}
