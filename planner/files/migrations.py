"""Bring the plans of earlier formats up to date. Their names are as those formats had them."""

from typing import Any

from passes.ir.names import module_in, node_name
from passes.ir.plan import Decision

from .folding import unfold_names

# Up to format 3, each action's fields stood among the layout's own.
_SECTIONS = {
    "offload": {name: name for name in ("window_bytes", "drain_at", "fetch_order")},
    "sliced_loss": {"losses": "sliceable", "upcasts": "upcasts"},
    "states": {"steps_in_pieces": "steps_in_buckets"},
    "module_checkpoint": {"drawing": "drawing"},
}
# Up to format 4, a step's peak was estimated from these. It is measured now.
_ESTIMATES = (
    *("buffer_bytes", "varying_bytes", "held_bytes", "input_elements"),
    *("widths", "unfolded_bytes"),
)


def migrated_layout(layout: dict[str, Any], version: int) -> dict[str, Any]:
    """`layout` is as the file has it."""
    if version < 4:
        layout = _with_sections(layout, version)
    if version < 5:
        layout = {key: value for key, value in layout.items() if key not in _ESTIMATES}
        sections = dict(layout.get("sections", {}))
        sliceable = sections.pop("sliced_loss", {}).get("sliceable", {})
        intercepted = list(unfold_names(layout.get("intercepted", {})))
        losses = {
            name: _loss(name, n, links, intercepted) for name, (n, links) in sliceable.items()
        }
        layout["sections"] = sections | {"rows": {"losses": losses}}
    return layout


def _loss(name: str, classes: int, links: int, intercepted: list[str]) -> dict[str, Any]:
    """Only cross-entropy was sliced, with the upcast and the softmax that were linked to it."""
    modules = {module_in(name), *(intercepted if links else ())}
    starts = [node_name(module, op) for module in modules for op in ("to_copy", "log_softmax")]
    return {"width": classes, "starts": starts}


def _with_sections(layout: dict[str, Any], version: int) -> dict[str, Any]:
    # The other fields of a plan imply these.
    layout = {k: v for k, v in layout.items() if k not in ("bystanders", "quiet", "fetches_states")}
    layout.setdefault("no_grad_apart", False)
    if version == 1:
        layout["unneeded"] = layout.pop("passing")
    if "roomy" in layout:
        layout["drop_on_return"] = layout.pop("roomy")
    if "drawing" in layout:
        layout["drawing"] = list(unfold_names(layout["drawing"]))
    sections = {
        key: {new: layout.pop(old) for old, new in names.items() if old in layout}
        for key, names in _SECTIONS.items()
    }
    return layout | {"sections": sections}


def digested_details(decision: Decision, version: int) -> tuple[Any, ...]:
    """A decision's details, as they enter the digest of a plan of this format."""
    details = decision.details
    if version >= 4:
        return tuple(sorted(details.items()))
    return details.get("as_bits", False), details.get("slice_rows") or 0
