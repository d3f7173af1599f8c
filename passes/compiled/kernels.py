"""A kernel of Inductor's as an op: what it reads, writes and computes, from its source."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..introspect.ops import Launch, OpInfo

Role = Literal["in", "out", "in_out", "unknown"]

FUSED = "fused"
# What a kernel's source may call, and the eager op that costs about as much for each element.
_COSTLY = {
    r"rand\w*\(": "bernoulli",
    r"\berf\w*\(": "gelu",
    r"\btanh\(": "tanh",
    r"\b(exp|log)\w*\(": "exp",
    r"\b(sin|cos)\(": "sin",
    r"welford": "layer_norm",
}


@dataclass(frozen=True, slots=True)
class Blank:
    """A buffer that its first writer will allocate."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def like(buffer: Tensor | Blank) -> Blank:
        if isinstance(buffer, Blank):
            return buffer
        return Blank(tuple(buffer.shape), buffer.stride(), buffer.dtype, buffer.device)

    def allocated(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


class Signature(NamedTuple):
    roles: tuple[Role, ...]
    """Of its parameters. Sizes are `unknown`."""
    fuses: tuple[str, ...]
    varies: bool
    """It adds with atomics, or leaves parts of a workspace unwritten."""
    source: str


def signature_of(name: str, source: str) -> Signature | None:
    """For a kernel in C++ or Triton."""
    in_cpp = re.search(r"\bvoid\s+kernel\s*\((.*?)\)", source, re.DOTALL)
    if not (found := in_cpp or re.search(r"^def \w+\((.*?)\)", source, re.DOTALL | re.MULTILINE)):
        return None
    body, parameters = source[found.end() :], found[1].split(",")
    fuses = [family for pattern, family in _COSTLY.items() if re.search(pattern, body)]
    fuses += ["max_pool2d_with_indices"] * ("max_pool" in name)
    varies = "atomic_" in body or "ws_ptr" in found[1] or "sem_ptr" in found[1]
    return Signature(tuple(map(_role, parameters)), tuple(fuses), varies, body)


def _role(parameter: str) -> Role:
    if re.search(r"\bin_out_ptr\d*\b", parameter):
        return "in_out"
    if re.search(r"\bout_ptr\d*\b", parameter):
        return "out"
    return "in" if re.search(r"\bconst\b|\bin_ptr\d*\b|\barg_\w+", parameter) else "unknown"


class Kernel(Launch):
    """It allocates the blanks among its arguments, and returns those."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        blanks: tuple[int, ...],
        written: tuple[int, ...],
        signature: Signature | None = None,
        refusal: str | None = None,
    ) -> None:
        self._function, self._blanks = function, blanks
        self.fuses, self.source = (signature.fuses, signature.source) if signature else ((), "")
        self.info = OpInfo(
            name,
            name,
            allocates=bool(blanks),
            fills_results=True,
            varies=bool(refusal),
            is_heavy=name != FUSED,
            written=tuple((position, "") for position in written),
            refusal=refusal,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        filled = list(args)
        for position in self._blanks:
            filled[position] = args[position].allocated()
        self._function(*filled, **kwargs)
        return [filled[position] for position in self._blanks]
