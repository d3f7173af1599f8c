"""Drop a saved tensor, and rebuild it in backward by running its ops again.

It holds nothing of its own. The tape has the ops, and their times are its price.
"""

from ..ir.actions import SavedTensorAction


class Recompute(SavedTensorAction):
    word, reason = "checkpoint", "cheap for its size"
    packs, replays = False, True


RECOMPUTE = Recompute()
