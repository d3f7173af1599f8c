"""A plan as YAML for review. `docs/plan-format.md` describes it."""

from __future__ import annotations

import hashlib
import re
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from passes.actions import REGISTRY
from passes.ir import PathLike
from passes.ir.errors import PlannerError
from passes.ir.names import module_in
from passes.ir.plan import NAME_LISTS, Decision, Frozen, PlanData
from passes.ir.units import format_bytes

from .folding import fold, unfold, unfold_names
from .migrations import digested_details, migrated_layout
from .yaml_io import check_format, first_fault, read_yaml

FORMAT = 5

PlanType = TypeVar("PlanType", bound=PlanData)

_PREDICTIONS = {
    "peak_bytes": "predicted_peak_bytes",
    "baseline_peak_bytes": "baseline_peak_bytes",
    "host_bytes": "predicted_host_bytes",
    "overhead": "predicted_overhead",
    "solver_gap": "solver_gap",
    "peak_breakdown": "peak_breakdown",
    "checkpointing_peak_bytes": "checkpointing_peak_bytes",
    "checkpointing_overhead": "checkpointing_overhead",
}
_COMMENTS = {
    "predicted": "Predictions for the plan as it was written. Any edit voids them; to price it\n"
    "# again, run `python -m planner check model.py plan.yaml`.",
    "decisions": "Each action is one of: ACTIONS. A layer may be in several groups\n"
    "# such as {0-7}. To change it alone, copy the group and split its numbers.",
    "layout": "How the plan finds its way in the model. Not for editing.",
}


class _Document(Frozen):
    format: int
    budget_bytes: Any
    predicted: dict[str, Any] | None = None
    assumptions: Any
    notes: Any = ()
    decisions: dict[str, dict[str, dict[str, Any]]]
    layout: dict[str, Any]
    end: Any


def to_yaml(plan: PlanData) -> str:
    predicted = None
    if plan.predicted_peak_bytes is not None:
        predicted = {key: getattr(plan, field) for key, field in _PREDICTIONS.items()}
        predicted = {key: value for key, value in predicted.items() if value is not None}
        predicted["priced_for"] = _digest(plan, FORMAT)
    layout = plan.layout.model_dump(mode="json", exclude_defaults=True)
    for key, value in layout.items():
        if key in NAME_LISTS:
            folded = fold((name, None) for name in value)
            layout[key] = {label: _OneLine(names) for label, names in folded.items()}
        elif key in ("modules", "units"):
            layout[key] = {label: _OneLineMap(own) for label, own in fold(value.items()).items()}
        elif key == "sections":
            layout[key] = {name: _OneLineMap(own) for name, own in value.items()}
        elif isinstance(value, list):
            layout[key] = _OneLine(value)
    sections = {
        "format": FORMAT,
        "budget_bytes": plan.budget_bytes,
        "predicted": predicted,
        "assumptions": plan.assumptions.model_dump(mode="json", exclude_defaults=True),
        "notes": list(plan.notes),
        "decisions": fold((decision.node, _entry(decision)) for decision in plan.decisions),
        "layout": layout,
        "end": "of plan",
    }
    text = ""
    for key, value in sections.items():
        comment = _COMMENTS.get(key, "").replace("ACTIONS", ", ".join(REGISTRY.words))
        text += comment and f"\n# {comment}\n"
        dumped = yaml.dump(
            {key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30
        )
        text += dumped if key in ("assumptions", "notes", "layout") else _with_sizes(dumped)
    return text


def from_yaml(kind: type[PlanType], path: PathLike) -> PlanType:
    raw = read_yaml(path)
    check_format(raw, path, FORMAT)
    if "end" not in raw:
        raise PlannerError(f"{path} is cut short, or is not a plan: it lacks `end: of plan`.")
    try:
        document = _Document.model_validate(raw)
        predicted, details = document.predicted or {}, REGISTRY.details_schema()
        plan = kind(
            budget_bytes=document.budget_bytes,
            assumptions=document.assumptions,
            notes=document.notes,
            decisions=tuple(
                _decision(*item, details) for item in unfold(document.decisions).items()
            ),
            layout=_layout(document.layout, document.format),
            **{field: predicted.get(key) for key, field in _PREDICTIONS.items()},
        )
    except ValidationError as error:
        raise PlannerError(f"{path} is not a valid plan. {first_fault(error)}.") from error
    except ValueError as error:
        raise PlannerError(f"{path} is not a valid plan: {error}.") from error
    if predicted.get("priced_for") != _digest(plan, document.format):
        return plan.model_copy(update=dict.fromkeys(_PREDICTIONS.values()))
    return plan


def _entry(decision: Decision) -> _OneLineMap:
    fields = decision.model_dump(mode="json", exclude={"node", "module"}, exclude_defaults=True)
    return _OneLineMap(sorted(fields.items(), key=lambda item: item[0] == "reason"))


def _decision(node: str, entry: dict[str, Any], schema: type[Frozen]) -> Decision:
    own = {key: value for key, value in entry.items() if key in Decision.model_fields}
    try:
        decision = Decision.model_validate({**own, "node": node, "module": module_in(node)})
        details = {key: value for key, value in entry.items() if key not in own}
        checked = schema.model_validate({**details, "action": decision.action})
    except ValidationError as error:
        raise ValueError(f"at {node!r}, {first_fault(error)}") from error
    return decision.model_copy(update=checked.model_dump(exclude_defaults=True))


def _layout(layout: dict[str, Any], version: int) -> Any:
    try:
        layout = migrated_layout(layout, version)
        for key, folded in layout.items():
            if key in NAME_LISTS:
                layout[key] = unfold_names(folded)
            elif key in ("modules", "units"):
                layout[key] = unfold(folded)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("its layout section is damaged. Plan again") from error
    sections = REGISTRY.sections_schema().model_validate(layout.get("sections", {}))
    return layout | {"sections": sections.model_dump(mode="json", exclude_defaults=True)}


def _digest(plan: PlanData, version: int) -> str:
    """Covers all that the predictions rest on, and the predictions themselves."""
    actions = sorted(
        (d.node, d.action, d.stage, *digested_details(d, version)) for d in plan.decisions
    )
    figures = (plan.budget_bytes, plan.predicted_peak_bytes, plan.predicted_overhead)
    step = plan.assumptions.model_dump(exclude_defaults=True)
    return "sha256-" + hashlib.sha256(repr((actions, figures, step)).encode()).hexdigest()[:16]


def _with_sizes(text: str) -> str:
    def annotate(line: str) -> str:
        match = re.search(r"(?:size_bytes: ([0-9]+),.*|^(?!.*\{)[^:]*: ([0-9]{4,}))$", line)
        return f"{line}  # {format_bytes(int(match[1] or match[2]))}" if match else line

    return "\n".join(map(annotate, text.split("\n")))


class _OneLine(list[str]):
    pass


class _OneLineMap(dict[str, Any]):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_TAG = "tag:yaml.org,2002:"
_Dumper.add_representer(_OneLine, lambda d, items: d.represent_sequence(_TAG + "seq", items, True))
_Dumper.add_representer(
    _OneLineMap, lambda d, items: d.represent_mapping(_TAG + "map", items, True)
)
_Dumper.add_representer(
    str, lambda d, text: d.represent_scalar(_TAG + "str", text, None if text.isprintable() else '"')
)
