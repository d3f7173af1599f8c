"""Load the user's model file."""

import os
import re
import sys
import traceback
import types
from itertools import takewhile
from pathlib import Path
from typing import Any

from passes.ir.errors import PlannerError

from ..shadowing import PACKAGES

_MODULE = "_planned_model"
_OPTIONAL = ("loss_fn", "target", "optimizer")


def load_model_file(path: str) -> tuple[Any, Any, dict[str, Any]]:
    """Its `model` and `sample_input`, and whichever options it defines."""
    if not Path(path).is_file():
        raise PlannerError(f"There is no model file {path}.")
    # Import it as a script would run, but under another name, so that its main guard stays shut.
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    sys.path.insert(0, str(Path(path).resolve().parent))
    package, root = _package_of(Path(path).resolve())
    module.__package__ = package
    if package:  # Its own folder stays on the path, but behind its package's.
        sys.path.insert(0, str(root))
    arguments, sys.argv = sys.argv, [path]
    try:
        # Not through cached bytecode, which goes by whole seconds and can hide a quick edit.
        code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        exec(code, defined := vars(module))
        built = defined["build"]() if "model" not in defined and "build" in defined else None
    except (Exception, SystemExit) as error:
        hint = _name_clash(Path(path).resolve().parent)
        raise PlannerError(f"{path} failed: {type(error).__name__}: {error}{hint}") from error
    finally:
        sys.argv = arguments
    if built is None and not {"model", "sample_input"} <= defined.keys():
        raise PlannerError(
            f"{path} must define `model` and `sample_input`, or a `build()` that returns both."
        )
    if built is not None and not (isinstance(built, (tuple, list)) and len(built) == 2):
        raise PlannerError(f"build() in {path} must return (model, sample_input).")
    model, sample_input = built or (defined["model"], defined["sample_input"])
    return model, sample_input, {name: defined[name] for name in _OPTIONAL if name in defined}


def _package_of(file: Path) -> tuple[str, Path]:
    """The package that the file's relative imports start from, and the folder that holds it."""
    dots = re.findall(rb"(?m)^\s*from\s+(\.+)", file.read_bytes())
    folders = list(file.parents)
    marked = len([*takewhile(lambda folder: (folder / "__init__.py").exists(), folders)])
    depth = min(max([marked, *map(len, dots)]), len(folders) - 1)
    return ".".join(folder.name for folder in reversed(folders[:depth])), folders[depth]


def _name_clash(folder: Path) -> str:
    for name in PACKAGES:
        own = [path for path in (folder / name, folder / f"{name}.py") if path.exists()]
        if own and folder != Path(__file__).resolve().parents[2]:
            return f". The planner's own package `{name}` shadows {own[0]}: rename yours."
    return ""


def users_line(error: BaseException, path: str) -> str | None:
    """The innermost line of the model file or its siblings that led to an error of ours."""
    cause = error.__cause__
    if isinstance(cause, SyntaxError):
        return f"{cause.filename}, line {cause.lineno}: {(cause.text or '').strip()}"
    folder = Path(path).resolve().parent
    frames = traceback.extract_tb(cause.__traceback__) if cause else []
    own = [frame for frame in frames if Path(frame.filename).resolve().parent == folder]
    own = [frame for frame in own if frame.line]
    return f"{own[-1].filename}, line {own[-1].lineno}: {own[-1].line}" if own else None
