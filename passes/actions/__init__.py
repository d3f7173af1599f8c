"""The ways to save memory. To add one, write its file or folder, and list it here."""

from ..ir.actions import KEEP
from ..ir.registry import Registry
from .bits import BITS
from .module_checkpoint import MODULE_CHECKPOINT
from .offload import OFFLOAD
from .recompute import RECOMPUTE
from .rows import ROWS
from .states import STATES

REGISTRY = Registry(
    actions=(KEEP, OFFLOAD, RECOMPUTE, BITS),
    transforms=(MODULE_CHECKPOINT, ROWS, STATES),
)
