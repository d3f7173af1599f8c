"""From the annotated graph to the problem that the solver sees."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from cost_models.hardware import Hardware
from cost_models.optimizer import OptimizerMemory, Update

from ..cross_entropy.cost import with_sliced_losses
from ..ir.actions import Action
from ..ir.graph import Trace
from .pins import with_pins
from .problem import Lowered, lower
from .states import States, state_nodes


@dataclass(frozen=True)
class Setting:
    trace: Trace
    hardware: Hardware
    optimizer: OptimizerMemory
    allowed: frozenset[Action]
    host_budget: int | None
    pins: Mapping[str, str]
    """The user's actions, by node."""
    movable: frozenset[str] = frozenset()
    """The kinds of state that may leave the device."""
    update: Update | None = None
    """Set if the user lets states leave."""
    accumulates: bool = False
    _sliced: dict[object, Trace] = field(default_factory=dict, init=False, repr=False)

    def lowered(
        self, slices: dict[str, int] | None = None, without: Collection[Action | str] = ()
    ) -> Lowered:
        """`without` has the actions to leave out, and the kinds of state to keep."""
        hardware, update = self.hardware, self.update
        key = tuple((slices or {}).items())
        if slices and key not in self._sliced:
            self._sliced[key] = with_sliced_losses(self.trace, slices, hardware)
        trace = self._sliced.get(key, self.trace)
        optimizer = (update and update.in_pieces) or self.optimizer
        lowered = lower(trace, hardware, optimizer, self.allowed.difference(without))
        nodes = state_nodes(trace, hardware, update, self.movable.difference(without), self.pins)
        if nodes or update:
            forward = int(lowered.clock[trace.backward_start]) / 1e9
            compute = forward, lowered.step_seconds - forward
            lowered.states = States(nodes, hardware, update, self.accumulates, compute)
        return with_pins(lowered, self.pins) if self.pins else lowered
