"""Names that a trace and a run must agree on."""

from typing import Any

from torch.nn import functional as F

from ...introspect.graph_size import VIEW_NODES

CROSS_ENTROPY, LOSS, HEAD, TILES = "cross_entropy", "loss", "head_tiles", "tiles"
"""What stands for the op in the name of a decision."""


def is_cross_entropy(func: Any) -> bool:
    """None is recorded, sliced or not. With weights and smoothing, a mode changes its bits."""
    return func is F.cross_entropy or func is F.nll_loss


def passes_gradients_on(node_class: str) -> bool:
    """Whether such an autograd node may be given a deferred gradient, whatever its op was."""
    return node_class.startswith((*VIEW_NODES, "ToCopy")) and node_class[-1].isdecimal()
