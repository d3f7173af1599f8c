"""Notice a call to which torch gives other bits because the recorder's mode is on.

Where the trace saw one, the interceptor switches the mode off around it. This is for other paths.
"""

from typing import Any

from ..introspect.ops import OpInfo
from ..introspect.user_code import calling_instruction
from ..ir.errors import PlannerError

# torch's other way starts with the first op, and goes on to one of the others in the same call.
_SIGNS = {
    "squeeze": ("a matmul that broadcasts a constant", {"mm", "bmm"}),
    "nll_loss_forward": ("a cross-entropy with both weights and smoothing", {"gather"}),
    "nll_loss2d_forward": ("a cross-entropy with both weights and smoothing", {"gather"}),
}
WATCHED_OPS = frozenset(_SIGNS).union(*(ends for _, ends in _SIGNS.values()))


class CompositeWatch:
    def __init__(self) -> None:
        self._started: tuple[str, object] | None = None

    def see(self, info: OpInfo, args: tuple[Any, ...], scope: str) -> None:
        if info.name == "squeeze":
            if args[1:] == (0,) and args[0].dim() == 3 and not args[0].requires_grad:
                self._started = info.name, calling_instruction()
        elif info.name in _SIGNS:
            self._started = (info.name, calling_instruction()) if args[2] is not None else None
        elif self._started:
            (name, instruction), self._started = self._started, None
            what, ends = _SIGNS[name]
            if info.name in ends and instruction == calling_instruction():
                raise untraced(scope, what)


def untraced(scope: str, what: str) -> PlannerError:
    return PlannerError(
        f"{scope or 'The root'} computes {what} on a path that the sample did not take, and "
        "recording it could change its bits. Plan again with a sample that takes this path."
    )
