"""Real peak against real step time, for the planner and its peers, side by side.

    python -m benchmarks.compare [MODEL ...]

The planner is given each peer's measured peak as its budget, so every peer has a direct rival.
A name such as compiled_resnet runs that model with its blocks compiled.
"""

import argparse
import json
import os
import sys
import warnings
from pathlib import Path

# Otherwise glibc returns large blocks to the kernel, and page faults drown the differences.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**33)}
COMPILED = "wide_llama", "wide_gpt2", "resnet"
RESULTS = Path(__file__).with_name("results.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="default: all")
    parser.add_argument("--rounds", type=int, default=13)
    arguments = parser.parse_args()
    if not ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ALLOCATOR)

    import torch
    import transformers

    from . import report
    from .models import MODELS
    from .race import compiled_race, eager_race

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    for name in arguments.models or [*MODELS, *(report.COMPILED + name for name in COMPILED)]:
        build = MODELS[name.removeprefix(report.COMPILED)]
        if name in MODELS:
            rows = eager_race(build, arguments.rounds, compilers=not name.startswith("wide"))
        else:
            rows = compiled_race(build, arguments.rounds)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(results | {name: rows}, indent=1) + "\n")
        print(report.table({name: rows}), flush=True)
    report.publish(json.loads(RESULTS.read_text()))


if __name__ == "__main__":
    main()
