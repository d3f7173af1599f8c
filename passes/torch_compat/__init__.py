"""Thin wrappers over torch's private API. No other package uses that API.

A private name may be gone in torch's next release. So each is looked up through `Private`, or used
under `needs`. A missing one then breaks no import, and only the feature that uses it raises.
"""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from ..ir.errors import PlannerError

PLANNING = "Planning"


def unsupported(feature: str, lack: object) -> PlannerError:
    return PlannerError(
        f"{feature} does not work with torch {torch.__version__}, whose private interface has "
        f"changed: {lack}. Upgrade torch-memory-planner, or install an earlier torch."
    )


@contextmanager
def needs(feature: str) -> Iterator[None]:
    """Around code that uses private names, and runs none of the user's. It also decorates."""
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        raise unsupported(feature, error) from error


class Missing(type):
    """Stands for a function or a class. It can be subclassed, and given to `isinstance`."""

    feature: str
    lacks: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(cls.feature, f"it has no {cls.lacks}")


class Private:
    """The functions and classes in a namespace of torch, such as `Private("torch._C")`."""

    def __init__(self, path: str, feature: str = PLANNING) -> None:
        self.path, self.feature = path, feature

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            found = getattr(pkgutil.resolve_name(self.path), name)
        except (AttributeError, ImportError):
            found = Missing(name, (), {"feature": self.feature, "lacks": f"{self.path}.{name}"})
        setattr(self, name, found)  # Later lookups do not come here.
        return found


C = Private("torch._C")
