"""Find the user's code on the call stack, and point warnings at it."""

import inspect
import os
import traceback
import warnings
from pathlib import Path
from types import CodeType, FrameType

import torch

from ..ir.errors import PlanWarning

_ROOT = Path(__file__).parents[2]
OUR_FOLDERS = {name: f"{_ROOT / name}{os.sep}" for name in ("planner", "passes", "cost_models")}
_OURS = tuple(OUR_FOLDERS.values())
_NOT_THE_USERS = (f"{Path(torch.__file__).parent}{os.sep}", *_OURS)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def users_frame() -> tuple[FrameType, int]:
    """The innermost frame outside torch and this project, and its `stacklevel` for the caller."""
    frame, level = inspect.currentframe(), 0
    assert frame is not None
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    return frame, level


def users_line() -> str:
    frame, _ = users_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def failing_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)] or frames
    return f"with {type(error).__name__} at {os.path.basename(own[-1].filename)}:{own[-1].lineno}"


def calling_instruction() -> tuple[int, int]:
    """In a dispatch mode: the same for all the ops that one call from Python leads to."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and is_ours(frame.f_code):
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti


def warn(message: str) -> None:
    warnings.warn(message, PlanWarning, stacklevel=users_frame()[1])


class Warner:
    """Warns once of each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def has_warned_of(self, topic: str) -> bool:
        return topic in self._topics

    def note(self, topic: str) -> None:
        """Another warning has covered it."""
        self._topics.add(topic)

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)
