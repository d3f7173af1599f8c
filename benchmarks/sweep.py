"""Does each architecture plan, fit and stay exact?

    python -m benchmarks.sweep [--compiled] [NAME ...]

Without names it runs them all, or ten of them compiled, and writes docs/architectures.md.
"""

import argparse
import os
import re
import sys
import warnings
from functools import partial
from pathlib import Path

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch
import transformers
from torch import nn

from planner import PlannerError

from . import fine_tuning  # noqa: F401  It adds its steps.
from .architectures import ARCHITECTURES
from .meter import train
from .peers import whole_blocks

PAGE = Path(__file__).parents[1] / "docs/architectures.md"
HEADER = (
    "| Architecture | Library | Kind | Unplanned | Least budget | Against checkpointing "
    "| Peak / budget | Fits | Exact |"
)
STEPS = 6
COMPILED = [
    "gpt2",
    "llama",
    "gemma2",
    "bert",
    "t5",
    "whisper",
    "vit",
    "convnext",
    "mobilenet_v2",
    "wav2vec2",
]


def blocks_in(module):
    """The innermost members of lists that have parts of their own, and a sibling of their class."""
    found = []
    for child in module.children():
        kinds = [type(each) for each in module.children()]
        is_listed = (
            isinstance(module, (nn.ModuleList, nn.Sequential)) and kinds.count(type(child)) > 1
        )
        inner = blocks_in(child)
        is_stage = (
            2 * sum(map(size_of, inner)) > size_of(child) and "expert" not in str(child).lower()
        )
        is_block = is_listed and list(child.children()) and not isinstance(child, nn.ModuleList)
        found += [child] if is_block and not is_stage else inner
    return found


def size_of(module):
    return sum(parameter.numel() for parameter in module.parameters())


def checkpointed_peak(build):
    """By the library's own switch, or else around each block."""
    job = build()
    switch = getattr(job.model, "model", None) if hasattr(job.model, "trainer") else job.model
    if getattr(switch, "supports_gradient_checkpointing", False):
        switch.gradient_checkpointing_enable({"use_reentrant": False})
    elif getattr(switch, "_supports_gradient_checkpointing", False):
        switch.enable_gradient_checkpointing()
    else:
        whole_blocks(blocks_in(job.model))
    return train(job, steps=STEPS).peak


def compiled(build):
    job = build()
    job.model.compile()
    train(job, steps=1)  # Compiling allocates too.
    return job


def examine(build, is_compared):
    """The table's cells, and the verdict. It trains at the least budget, and halfway to it."""
    plain, shares, exact = train(build(), steps=STEPS), [], True
    least, peaks = None, []
    for _ in range(2):
        job = build()
        try:
            plan = job.plan(max(least, (least + plain.peak) // 2) if least else "min")
            plan.apply(job.model)
            run = train(job, steps=STEPS)
        except PlannerError as error:
            return [f"{plain.peak / 1e6:.0f} MB", f"refused: {error}"], "refused"
        least = least or plan.budget_bytes
        peaks.append(run.peak)
        shares.append(run.peak / plan.budget_bytes)
        exact = exact and run.bits == plain.bits
    fits = max(shares) <= 1
    cells = [f"{plain.peak / 1e6:.0f} MB", f"{least / plain.peak:.0%}"]
    against = round(peaks[0] / checkpointed_peak(build), 2) if is_compared else 0
    cells += [f"{against:.2f}" if against <= 1 else f"**{against:.2f}**"] * is_compared
    cells += [", ".join(f"{share:.3f}" for share in shares)]
    cells += ["yes" if holds else "**no**" for holds in (fits, exact)]
    return cells, "passed" if fits and exact and against <= 1 else "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--compiled", action="store_true", help="the whole model, with Inductor")
    names, is_compiled = (arguments := parser.parse_args()).names, arguments.compiled
    if unknown := set(names) - ARCHITECTURES.keys():
        parser.error(f"no {', '.join(unknown)}. Choose from {', '.join(ARCHITECTURES)}")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    header = HEADER.replace("| Against checkpointing ", "") if is_compiled else HEADER
    lines, verdicts = [header, "| --- " * (header.count("|") - 1) + "|"], []
    for name in names or (COMPILED if is_compiled else ARCHITECTURES):
        torch.compiler.reset()
        kind, library, build = ARCHITECTURES[name]
        cells, verdict = examine(
            partial(compiled, build) if is_compiled else build, not is_compiled
        )
        lines.append(f"| {' | '.join([name, library, kind, *cells])} |")
        verdicts.append(verdict)
        print(lines[-1], flush=True)
    total = (
        f"With torch {torch.__version__.partition('+')[0]}, {verdicts.count('passed')} of "
        f"{len(verdicts)} pass, {verdicts.count('refused')} are refused, and "
        f"{verdicts.count('failed')} fail."
    )
    print(total)
    if not names:
        results = "\n".join([total, "", *lines, ""])
        marker = "compiled" if is_compiled else "results"
        pattern = rf"(?<=<!-- {marker} -->\n).*(?=<!-- end of {marker} -->)"
        PAGE.write_text(re.sub(pattern, lambda _: results, PAGE.read_text(), flags=re.DOTALL))
    return int("failed" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
