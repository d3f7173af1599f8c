"""The same step with another number of rows, and the largest size that fits a budget."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from passes.introspect.tensors import find_tensors
from passes.ir.errors import PlannerError
from passes.step.workload import Workload
from passes.torch_compat.tensors import map_tensors


def batch_size(workload: Workload) -> int:
    sizes = [len(t) for t in find_tensors((workload.args, workload.kwargs)) if t.dim()]
    if not sizes or not sizes[0]:
        raise PlannerError("sample_input has no tensor whose first dimension could be the batch.")
    return sizes[0]


def with_batch_size(workload: Workload, rows: int) -> Workload:
    """Repeat or cut the rows of each input whose first dimension is the batch."""
    size = batch_size(workload)

    def resize(tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) != size:
            return tensor
        picked = torch.arange(rows, device=tensor.device) % size
        if tensor.layout is torch.strided:
            return tensor.detach()[picked].requires_grad_(tensor.requires_grad)
        entries = tensor.detach().to_sparse_coo().index_select(0, picked).coalesce()
        return entries.to_sparse(layout=tensor.layout).requires_grad_(tensor.requires_grad)

    batch = workload.args, workload.kwargs, workload.target
    args, kwargs, target = map_tensors(resize, batch)
    return replace(workload, args=args, kwargs=kwargs, target=target)


def largest_size(least_peak: Callable[[int], int], budget: int, start: int, limit: int) -> int:
    """The largest whose least peak fits, or 0. Each guess costs a trace, so it interpolates."""
    peaks = {start: least_peak(start)}
    while True:
        low = max((rows for rows, peak in peaks.items() if peak <= budget), default=0)
        high = min((rows for rows in peaks if rows > low), default=limit + 1)
        if high - low == 1:
            return low
        (last, last_peak), (other, other_peak) = [*reversed(peaks.items()), (0, 0)][:2]
        slope = (last_peak - other_peak) / (last - other)
        trusted = slope > 0 and len(peaks) < 8
        guess = last + int((budget - last_peak) // slope) if trusted else (low + high) // 2
        guess = min(max(guess, low + 1), high - 1, 16 * max(low, start))
        peaks[guess] = least_peak(guess)
