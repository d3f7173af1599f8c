"""The first of two protocols: a way to hold one tensor that autograd saves.

The other is `Transform`. Each way to save memory implements one of them, in a file or folder of
`passes/actions`. The tracer, solver, simulator, runtime, files and reports know only the protocols.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

    from cost_models.call import TensorSpec
    from cost_models.devices import DeviceKind
    from cost_models.hardware import Hardware

    from ..devices.base import Device
    from ..lower import SearchSpace
    from ..lower.problem import Lowered
    from ..simulate import Solution
    from ..simulate.references import Outcome
    from . import PathLike
    from .graph import Op, Storage
    from .plan import PlanData, Section
    from .problem import PackedCost


class Variant(NamedTuple):
    """One form of the whole problem, such as "with copies that overlap". Each is solved apart."""

    value: Any
    """It is hashable, and is given back to the technique that offers it."""
    spends_memory: bool = False
    """It holds more in order to be faster, so the least peak is not looked for in it."""
    is_worth_a_quick_look: bool = True
    """A refusal that must be quick tries only the last of these."""
    is_a_last_resort: bool = False
    """It is slower than the grade before it, so it serves only where that one does not fit."""


@dataclass
class Resources:
    """What a plan runs with."""

    offload_dir: PathLike | None
    shared: dict[Any, Any] = field(default_factory=dict)
    """For what all plans of one function have in common, so that switching between them is free."""


class Technique:
    """What the two protocols share. No method here has to be overridden."""

    fields: ClassVar[Mapping[str, Any]] = {}
    """The fields that it adds to its decisions, each as its type and its default."""
    section_type: type[Section] | None = None
    """Of what it stores in a plan's layout."""
    feature = ""
    """What a summary calls it, if it has a `flag`."""
    is_graded = False
    """Each of its variants adds more time of its own than the last, and has a lower floor."""

    def variants(self, space: SearchSpace, baseline: Solution) -> Sequence[Variant]:
        return [Variant(None)]

    def variant_in(self, plan: PlanData, space: SearchSpace) -> Any:
        """The value of the variant that a saved plan has."""
        return None

    def change(self, space: SearchSpace, variant: Any) -> SearchSpace:
        """The graph, and what is allowed, as they would be in this variant."""
        return space

    def lower(self, lowered: Lowered, space: SearchSpace, variant: Any) -> Lowered:
        """Add to the solver's problem what is no node of the graph."""
        return lowered

    def section(self, solution: Solution) -> Section | None:
        return None


class SavedStorage(NamedTuple):
    """What an action is asked to price."""

    storage: Storage
    writes: list[tuple[int, Op]]
    """The number of each of its values, and the op that made or overwrote it."""
    hardware: Hardware
    record_seconds: float
    """The host's time for one call into our Python."""


class Packed(Protocol):
    """A storage's content in another form. Dropping the object frees it."""

    def unpack(self) -> UntypedStorage | Tensor:
        """A tensor stands for the whole of its storage."""


class Packer:
    """An action's part in one forward. Whatever it unpacks is checked against a checksum."""

    def pack(self, name: str, storage: UntypedStorage) -> Packed:
        """Called as autograd saves the storage, unless the action `replays`."""
        raise NotImplementedError

    def pack_result(self, tensor: Tensor) -> Packed | None:
        """For an action that `replays`: a result that need not be replayed."""
        return None

    def pack_on_return(self, tensor: Tensor) -> Packed | None:
        """For an action that `packs_on_return`: a saved tensor whose ops ran unrecorded."""
        return None

    def write(
        self, packed: Packed | None, op: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> Packed | None:
        """Run an op that overwrites `args[0]`, and pack the result. None leaves it to the tape."""
        return None

    def before_write(self, storage: UntypedStorage) -> None:
        """Any storage is about to be overwritten."""

    def on_scope(self, scope: str) -> None:
        """One of the action's `scopes` has begun."""

    def finish(self) -> None:
        """The forward has returned."""

    def close(self) -> None:
        """It has returned or raised."""


class SavedTensorAction(Technique, Packer):
    """A new one sets `word` and `reason`, and overrides `price` and `pack`."""

    word: str
    """What plans and pins call it."""
    reason: str
    flag = ""
    """If it shares its word with an earlier action, the one of its `fields` that tells it apart."""
    how_to_allow = "allow it"
    packs = True
    """It holds values in another form, at the cost that `price` gives."""
    replays = False
    """The values that it does not pack are rebuilt from the tape, so their ops must allow that."""
    uses_host = False

    @property
    def only_replays(self) -> bool:
        return self.replays and not self.packs

    def price(self, saved: SavedStorage) -> PackedCost | None:
        """None if the action is not legal for this storage."""
        return None

    def packs_on_return(self, tensor: TensorSpec, kind: DeviceKind) -> bool:
        """Whether it can pack such a mask from its values alone, once its module has returned."""
        return False

    def seconds_saved_on_the_tape(self, op: Op, kind: DeviceKind) -> float:
        """If its `write` runs this op faster than torch does."""
        return 0.0

    def simulate(self, lowered: Lowered, choices: Choices, outcome: Outcome) -> None:
        """Add what the prices of single nodes leave out."""

    def scopes(self, plan: PlanData) -> Iterable[str]:
        """The module calls for which its packer wants `on_scope`."""
        return ()

    def packers(self, plan: PlanData, device: Device, resources: Resources) -> Callable[[], Packer]:
        """Called once for each device. The result is called for each forward."""
        return lambda: self


class _Keep(SavedTensorAction):
    word, reason, packs = "keep", "fits the budget", False


KEEP = _Keep()
"""What PyTorch does without a plan."""


class Choice(NamedTuple):
    action: SavedTensorAction = KEEP
    stage: int = 0
    """When rebuilt on the way to another node: 0 stays until its last use. Any other stage stays
    only if that node is of the same stage, and is otherwise rebuilt again. This nests replays."""


KEPT = Choice()
Choices = tuple[Choice, ...]
