"""Make an optimizer's one step go over its parameters a bucket at a time, if its source allows.

Its own loop over `param_groups` is handed more and smaller groups. So hooks, schedulers and
closures see one step, and everybody else sees the groups as they are.
"""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cost_models.call import TensorSpec

from ...introspect.objects import is_framework
from ...introspect.tensors import is_bare
from ...torch_compat.fsdp import local_part
from ...torch_compat.optimizers import has_own_step

Group = dict[str, Any]
Bucket = list[Tensor]
Visit = Callable[[Bucket, Bucket], None]
"""Called before each bucket, with it and the next. After the last, both are empty."""

# Fewer would hold more at once, and more would only add launches.
_BUCKETS = 48


def into_buckets(groups: Sequence[Sequence[Tensor]], count: int = _BUCKETS) -> list[list[Bucket]]:
    """The buckets of each group. Each is a single parameter, or at most a share of all."""
    sizes = [p.numel() * p.element_size() * p.requires_grad for group in groups for p in group]
    most, remaining = sum(sizes) // count, iter(sizes)
    found: list[list[Bucket]] = []
    for group in groups:
        buckets: list[Bucket] = [[]]
        filled = 0
        for parameter, size in zip(group, remaining, strict=False):
            if filled and size and filled + size > most:
                buckets.append([])
                filled = 0
            buckets[-1].append(parameter)
            filled += size
        found.append(buckets)
    return found


class InBuckets(list[Group]):
    """Stands for `param_groups` during a step."""

    def __init__(self, optimizer: Optimizer, visit: Visit | None = None) -> None:
        self.whole: list[Group] = getattr(optimizer.param_groups, "whole", optimizer.param_groups)
        super().__init__(optimizer.param_groups[:])
        self._step, self._visit = _own_step(optimizer).__code__, visit

    def __iter__(self) -> Iterator[Group]:
        is_own = sys._getframe(1).f_code is self._step  # noqa: SLF001
        return self._buckets() if is_own else super().__iter__()

    def _buckets(self) -> Iterator[Group]:
        by_group = into_buckets([group["params"] for group in self])
        following: Iterator[Bucket] = iter([*itertools.chain(*by_group), []][1:])
        for group, buckets in zip(self, by_group, strict=True):
            for bucket in buckets:
                if self._visit:
                    self._visit(bucket, next(following))
                yield group | {"params": bucket}
        if self._visit:
            self._visit([], [])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self[:],)


# Read in torch 2.13 and 2.14: each has one loop over its groups, and nothing in it ties one
# parameter's update to another's.
INDEPENDENT = {
    getattr(torch.optim, name)
    for name in (
        *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam"),
        *("RAdam", "RMSprop", "Rprop", "SGD"),
    )
}


def updates_are_independent(optimizer: Optimizer) -> bool:
    """Only where its source is known. No trial can show what a step will do later."""
    if type(optimizer) not in INDEPENDENT or has_own_step(optimizer):
        return False
    if not is_framework(_own_step(optimizer).__globals__):
        return False
    # One tensor that is unlike the others takes its whole list off the foreach kernels, which
    # round differently.
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    tensors = (local_part(t) for p in parameters for t in (p, p.grad) if t is not None)
    return len({p.device for p in parameters}) <= 1 and all(
        is_bare(t) and TensorSpec.of(t).is_dense for t in tensors
    )


def _own_step(optimizer: Optimizer) -> Any:
    return inspect.unwrap(type(optimizer).step)
