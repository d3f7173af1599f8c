"""A plan, as plain data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from .names import natural_order, split_block

Count = Annotated[int, Field(ge=0, strict=True)]
Rows = Annotated[int, Field(gt=0, strict=True)]
Word = Annotated[
    str,
    BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text),
]
_SORTED = AfterValidator(lambda names: tuple(sorted(names, key=natural_order)))
Names = Annotated[tuple[str, ...], _SORTED]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Decision(Frozen):
    """What happens to a storage that backward needs, or to a node of a transform."""

    model_config = ConfigDict(extra="allow")

    node: str
    module: str
    action: Word
    size_bytes: Count
    recompute_flops: Count
    reason: str
    stage: Count = 0
    """Above 0, it is rebuilt again instead of staying while nodes of other stages are rebuilt."""
    grad_fn: str | None = None
    """Which autograd node in its module can make it again, such as `MulBackward0 2/3`."""
    max_size_bytes: Count | Literal["unbounded"] | None = None
    """Set if its size depends on the data."""
    only: tuple[Word, ...] | None = None
    """Set if some actions would not be exact, or would free nothing: the others."""

    @property
    def details(self) -> dict[str, Any]:
        """The fields that only its action or transform knows."""
        return self.model_extra or {}

    @model_validator(mode="after")
    def _is_legal(self) -> Decision:
        if self.only is not None and self.action not in self.only:
            raise ValueError(f"its action must be {' or '.join(self.only)}: {self.reason}")
        return self


class Assumptions(Frozen):
    """The step that the predictions are for."""

    inputs: tuple[str, ...]
    optimizer: str
    grad_accumulation: bool
    precision: str
    autocast: Literal["bfloat16", "float16"] | None = None
    hardware: str
    device: Literal["cpu", "cuda"]
    host_budget_bytes: Count | None = None
    ddp: tuple[Literal["buckets", "gradients", "outputs"], ...] | None = None
    """What DDP holds: buckets, gradients apart from those, and a copy of the outputs."""
    fsdp: Count | None = None
    """The ranks that share the parameters."""
    fsdp_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    fsdp_no_sync: bool | None = None
    """Gradients accumulate whole, and are reduced only after the last micro-batch."""
    settings: tuple[str, ...] = ()
    """torch's switches that were on, of those that change what kernels take."""
    expandable_segments: bool | None = None
    """The budget needs CUDA's allocator not to fragment, so the first forward sets that."""
    offload_states: bool | None = None
    regions: Literal["modules"] | None = None
    exact: bool = True
    """If not, the plan may change rounding."""


class Section(Frozen):
    """What one action or transform stores in a layout. Each field has a default."""

    key: ClassVar[str]

    @classmethod
    def of(cls, plan: PlanData) -> Self:
        return cls.model_validate(plan.layout.sections.get(cls.key, {}))


class Layout(Frozen):
    """What the rewriter needs to know of the traced model. Not for editing."""

    modules: dict[str, str]
    """Class and parameter shapes by path, to recognise the model."""
    units: dict[str, str] = {}
    """FSDP's settings by path."""
    compiled: Names = ()
    """Modules that were traced in their compiled form."""
    compiled_calls: Count = 0
    compiled_graphs: tuple[str, ...] = ()
    """A digest of each graph of Inductor's that ran."""
    unneeded: Names
    """Traced ops whose results backward does not need. Any other op is on a new branch."""
    writers: Names = ()
    """Module calls that overwrite what another op reads, or what another module made."""
    unhooked: Names = ()
    intercepted: Names = ()
    drop_on_return: Names = ()
    """Modules that can run unrecorded, and drop from their autograd graph when they return."""
    drop_together: tuple[tuple[str, ...], ...] = ()
    """Runs of their calls, which all drop when the last has returned."""
    sections: dict[str, dict[str, Any]] = {}
    """By its key, each `Section` that is not empty."""
    no_grad_apart: bool = True
    """Calls and ops under `no_grad` are counted apart in names. In plan format 1 they were not."""
    replaces_checkpointing: bool = False
    """The checkpointing that a library has switched on in the model is skipped."""
    calls_backward: bool = False
    has_forward_in_backward: bool = False
    graph_size: tuple[Count, Count, Count, Count] = (0, 0, 0, 0)
    """The sample's `GraphSize`."""
    transient_bytes: tuple[Count, Count] = (0, 0)
    """By how much the forward, and then the loss and backward, rise above the forward's end."""


NAME_LISTS = [name for name, field in Layout.model_fields.items() if _SORTED in field.metadata]


class PlanData(Frozen):
    budget_bytes: Count
    predicted_peak_bytes: Count | None
    baseline_peak_bytes: Count | None
    predicted_overhead: float | None
    """0.05 means 5% more time per step."""
    solver_gap: float | None
    """The share of the overhead that a better pick from the solver's options might save."""
    peak_breakdown: dict[str, Count] | None
    """What fills the memory at the predicted peak."""
    predicted_host_bytes: Count | None = None
    """All that it pins, or writes to disk."""
    checkpointing_peak_bytes: Count | None = None
    checkpointing_overhead: float | None = None
    """These two are estimates for stock checkpointing of every block, if the model has blocks."""
    assumptions: Assumptions
    notes: tuple[str, ...] = ()
    decisions: tuple[Decision, ...] = Field(repr=False)
    layout: Layout = Field(repr=False)

    @field_validator("decisions")
    @classmethod
    def _by_block(cls, decisions: Iterable[Decision]) -> tuple[Decision, ...]:
        """Blocks go by name, and keep their order inside."""
        return tuple(sorted(decisions, key=lambda d: natural_order(split_block(d.node)[0])))
