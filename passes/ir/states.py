"""States: memory that outlives a step. Each is one node, which is kept or offloaded.

A block has up to three, named `block:weights` and so on. What the model returns is `:output`.
"""

from .names import split_name

WEIGHTS, GRADIENTS, OPTIMIZER_STATE, OUTPUT = "weights", "gradients", "optimizer_state", "output"
KINDS = (WEIGHTS, GRADIENTS, OPTIMIZER_STATE, OUTPUT)

PAGE_BYTES = 4096
"""Host memory is mapped by the page, so a storage of at most this size never leaves."""


def state_kind(node: str) -> str | None:
    """None for an activation."""
    kind = split_name(node)[1].partition("#")[0]
    return kind if kind in KINDS else None
