"""The options of planning, listed once for `optimize`, the command line and the trainers.

It imports no torch, so that the command line can answer `--help` at once.
"""

from __future__ import annotations

import argparse
import inspect
import os
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from passes.ir import PathLike
from passes.ir.errors import PlannerError

Function = TypeVar("Function", bound=Callable[..., Any])


def _option(default: Any, doc: str, *, trainers: bool = True, word: str = "", **flag: Any) -> Any:
    """`flag` is for argparse. Where `trainers` is false, a trainer knows the answer itself."""
    metadata = {"doc": doc, "trainers": trainers, "word": word, "flag": flag}
    return field(default=default, metadata=metadata)


def _pin(text: str) -> tuple[str, str]:
    pattern, equals, action = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form PATTERN=ACTION")
    return pattern, action


@dataclass(frozen=True, kw_only=True)
class Options:
    loss_fn: Callable[..., Any] | None = _option(
        None, "From the output to a scalar. By default, the output's own loss.", trainers=False
    )
    target: Any = _option(None, "If given, the loss is loss_fn(output, target).", trainers=False)
    optimizer: Any = _option(
        "adamw",
        "An instance, a list of them, or adamw, adam, adafactor, sgd, sgd_momentum or none.",
        metavar="NAME",
    )
    grad_accumulation: bool = _option(
        False, "Gradients are resident during the forward.", trainers=False, action="store_true"
    )
    hardware: PathLike | None = _option(
        None, "A preset's name or a hardware file. By default, the model's device.", metavar="NAME"
    )
    exact: bool = _option(
        True,
        "Results keep their bits. Otherwise row-wise layers may be computed in tiles.",
        word="inexact",
        action="store_false",
    )
    recompute: bool = _option(True, "Activations may be dropped and rebuilt.", action="store_false")
    offload: bool = _option(
        True, "Activations and outputs may leave the device.", action="store_false"
    )
    offload_states: bool = _option(
        False, "Weights, gradients and optimizer state may leave it too.", action="store_true"
    )
    regions: str = _option(
        "nodes",
        "With modules, only whole modules are checkpointed, and plan.code() needs only torch.",
        choices=["nodes", "modules"],
    )
    offload_dir: PathLike | None = _option(None, "Where the CPU offloads to.", metavar="DIR")
    host_budget: float | str | None = _option(
        None, "The most to offload. By default, half of the host's RAM.", metavar="SIZE"
    )
    pin: Mapping[str, str] | None = _option(
        None,
        "Actions by pattern over module paths, such as *.mlp=checkpoint.",
        type=_pin,
        action="append",
        metavar="PATTERN=ACTION",
    )
    ddp: bool = _option(
        False, "Plan a plain model as one rank of DDP.", trainers=False, action="store_true"
    )
    fsdp: int | None = _option(
        None,
        "Plan a plain model as one of this many ranks of FSDP, with each block a unit.",
        trainers=False,
        type=int,
        metavar="RANKS",
    )
    fsdp_dtype: Any = _option(
        None, "What FSDP gathers parameters in.", trainers=False, choices=["bfloat16", "float16"]
    )
    time_limit: float = _option(
        30, "For the solver, in deterministic units of about a second.", type=float, metavar="N"
    )

    def __post_init__(self) -> None:
        limit = self.time_limit
        if isinstance(limit, bool) or not (isinstance(limit, (int, float)) and limit >= 0):
            raise PlannerError(f"time_limit must be a number of seconds, not {limit!r}.")
        if not isinstance(self.exact, bool):
            raise PlannerError(f"exact must be True or False, not {self.exact!r}.")
        if self.regions not in ("nodes", "modules"):
            raise PlannerError(f"regions must be 'nodes' or 'modules', not {self.regions!r}.")
        if self.regions == "modules" and self.offload_states:
            raise PlannerError("Stock torch cannot offload states. Leave out regions='modules'.")

    @classmethod
    def of(cls, given: Mapping[str, Any], for_a_trainer: bool = False) -> Options:
        known = TRAINERS_OPTIONS if for_a_trainer else [each.name for each in fields(cls)]
        if unknown := sorted(given.keys() - set(known)):
            raise PlannerError(f"There is no option {unknown[0]}. Choose from {', '.join(known)}.")
        return cls(**given)


TRAINERS_OPTIONS = [each.name for each in fields(Options) if each.metadata["trainers"]]


def check_offload_dir(folder: PathLike | None) -> None:
    if folder is not None and not os.path.isdir(folder):
        raise PlannerError(f"offload_dir {folder} is not a directory. Create it first.")


def add_flags(parser: argparse.ArgumentParser, *names: str) -> None:
    """These options, or else all that have a flag. One that is not given sets nothing."""
    for each in fields(Options):
        flag, doc = each.metadata["flag"], each.metadata["doc"]
        if flag and each.name in (names or [each.name]):
            word = ("no-" if each.default is True else "") + each.name.replace("_", "-")
            word = each.metadata["word"] or word
            doc = f"Forbid this: {doc}" if each.default is True else doc
            parser.add_argument(
                f"--{word}", dest=each.name, default=argparse.SUPPRESS, help=doc, **flag
            )


def flags_given(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {
        each.name: vars(arguments)[each.name] for each in fields(Options) if each.name in arguments
    }
    return given | ({"pin": dict(given["pin"])} if "pin" in given else {})


def takes_options(function: Function) -> Function:
    """Spell `**options` out, in its signature and where its docstring says `options: ...`."""
    own = list(inspect.signature(function).parameters.values())[:-1]
    options = inspect.signature(Options).parameters.values()
    vars(function)["__signature__"] = inspect.signature(function).replace(
        parameters=[*own, *options]
    )
    lines = (f"{each.name}: {each.metadata['doc']}" for each in fields(Options))
    listed = textwrap.indent("\n".join(lines), " " * 4).lstrip()
    function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("options: ...", listed)
    return function
