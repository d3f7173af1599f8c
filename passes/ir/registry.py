"""The actions and transforms that there are, and which of them each decision is for."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import create_model

from .actions import KEEP, Choice, SavedTensorAction, Technique
from .plan import Decision, Frozen, PlanData
from .transforms import Transform


@dataclass
class Registry:
    actions: tuple[SavedTensorAction, ...]
    transforms: tuple[Transform, ...]

    @property
    def techniques(self) -> tuple[Technique, ...]:
        return *self.transforms, *self.actions

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(action.word for action in self.actions))

    def choice_of(self, decision: Decision) -> Choice:
        named = (a for a in reversed(self.actions) if a.word == decision.action)
        action = next(a for a in named if not a.flag or decision.details.get(a.flag))
        return Choice(action, decision.stage * (action is not KEEP))

    def choices_in(self, plan: PlanData) -> dict[Decision, Choice]:
        """For its saved tensors, which is all that no transform decides."""
        others = {d.node for transform in self.transforms for d in transform.decisions_in(plan)}
        return {d: self.choice_of(d) for d in plan.decisions if d.node not in others}

    def details_schema(self) -> type[Frozen]:
        """For a decision's `action` and `details`."""
        fields: dict[str, Any] = {"action": (Literal[self.words], ...)}
        for technique in self.techniques:
            fields |= technique.fields
        return create_model("Details", __base__=Frozen, **fields)

    def sections_schema(self) -> type[Frozen]:
        """For a layout's `sections`."""
        kinds = filter(None, (technique.section_type for technique in self.techniques))
        fields: dict[str, Any] = {kind.key: (kind, kind()) for kind in kinds}
        return create_model("Sections", __base__=Frozen, **fields)
