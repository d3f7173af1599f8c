"""`run`: a script as Python would run it, with each trainer that it starts under the budget.

Nothing here imports torch or a trainer's library. Each is patched once the script imports it.
"""

import os
import runpy
import sys
import types
from argparse import Namespace
from importlib.machinery import SourceFileLoader

from passes.ir.errors import PlannerError

from ...options import Options, check_offload_dir, flags_given
from .launch import Launch


def prepare(arguments: Namespace, flags: list[str]) -> Launch:
    """`flags` are the words of the command line that come before the script."""
    Options.of(options := flags_given(arguments), for_a_trainer=True)
    if not (arguments.is_a_module or os.path.exists(arguments.script)):
        raise PlannerError(f"There is no script {arguments.script}. For a module, use -m.")
    if folder := options.get("offload_dir"):
        check_offload_dir(folder)
        options["offload_dir"] = os.path.abspath(folder)  # The script may change directory.
        flags = [*flags, "--offload-dir", options["offload_dir"]]
    return Launch(arguments.budget, options, flags)


def run(launch: Launch, script: str, is_a_module: bool, script_arguments: list[str]) -> None:
    """Its exceptions and its exit status pass through."""
    launch.install()
    sys.argv = [script, *script_arguments]
    try:
        if is_a_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            _run_file(script)
    except SystemExit:
        launch.say_if_unused()
        raise
    launch.say_if_unused()


def _run_file(script: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    if not os.path.isfile(script):
        runpy.run_path(script, run_name="__main__")
        return
    # `run_path` would leave `__file__` relative, and take `__main__` away before `atexit` runs.
    loader = SourceFileLoader("__main__", path := os.path.abspath(script))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, main.__loader__ = path, loader
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
