"""The plain data that passes hand to each other."""

import os
from collections.abc import Callable
from typing import TypeVar

PathLike = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]
"""Takes what is being done, how much of it is done, and the total, which is 0 if unknown."""


def no_progress(task: str, done: int, total: int) -> None:
    pass


Result = TypeVar("Result")
