"""The lines of a program that Inductor has generated."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from .kernels import Kernel, Role, Signature


@dataclass(eq=False)
class Statement:
    """By itself it is plain Python, and all that it does goes through the dispatcher."""

    code: CodeType
    reads: list[str]
    binds: list[str]
    saves: list[tuple[int, CodeType]] = field(default_factory=list)
    """The results that autograd can be given after it, by their position."""
    frees: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Check(Statement):
    """An assertion about a buffer. It is no reason to make that buffer, or to keep it."""


@dataclass(eq=False)
class Allocation(Statement):
    """Its code gives the shape, the strides and the dtype."""

    device: str = "cpu"
    arguments: Sequence[ast.expr] = ()


@dataclass(eq=False)
class Reuse(Statement):
    """A buffer gets a new name. Its code gives the new shape and strides, if it has any."""

    old: str = ""
    layout: Sequence[ast.expr] = ()
    is_fresh: bool = False
    """Only the memory is reused. That would tie unrelated values to one storage, so it is not."""


@dataclass(eq=False)
class Launch(Statement):
    """Its code gives the arguments and the keywords."""

    callee: str = ""
    names: Sequence[str | None] = ()
    """Of each argument that is a whole buffer."""
    signature: Signature | None = None
    """None for a library's kernel, whose last argument is its `out`."""
    kernels: dict[Any, Kernel] = field(default_factory=dict)

    def role_of(self, position: int) -> Role:
        if self.signature is None:
            return "out" if position == len(self.names) - 1 else "in"
        roles = self.signature.roles
        return roles[position] if position < len(roles) else "unknown"


@dataclass(eq=False)
class Program:
    inputs: list[str]
    statements: list[Statement]
    results: list[tuple[CodeType, list[str]] | None]
    """Each with the names that it reads. None for one that a statement saves."""
    device_index: int | None
    digest: str
