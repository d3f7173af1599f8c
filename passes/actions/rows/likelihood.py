"""A negative log-likelihood that is summed or averaged.

Its rows are independent until that reduction. So the slices give each row's loss, and torch's own
kernel reduces those once, in its own order.
"""

from typing import Any

from torch import Tensor

from cost_models.call import Call

from ...devices.base import Device

_NONE, _MEAN, _SUM = range(3)
BYTES_PER_LABEL = 32
"""What `reduced` takes."""


def unreduced(call: Call, device: Device, is_exact: bool) -> Call | None:
    """None for any other call, and for one whose bits would change."""
    if call.name not in ("nll_loss_forward", "nll_loss2d_forward"):
        return None
    scores, target, weight, reduction, ignored = call.args
    if reduction != _NONE and weight is not None and is_exact and device.fuses_class_weights:
        return None
    return call._replace(args=(scores, target, weight, _NONE, ignored))


def reduced(op: Any, args: Any, losses: Tensor) -> tuple[Tensor, Tensor]:
    """What `op(*args)` returns, given each row's loss."""
    _, target, weight, reduction, ignored = args
    is_ignored = target == ignored
    only_class = -is_ignored.long()

    def reduce(values: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
        return op(-values.unsqueeze(1), only_class, None, reduction, -1)

    if weight is None or reduction == _NONE:
        return reduce(losses, reduction)
    total, _ = reduce(losses, _SUM)
    total_weight, _ = reduce(weight[target.masked_fill(is_ignored, 0)], _SUM)
    return total / total_weight if reduction == _MEAN else total, total_weight
