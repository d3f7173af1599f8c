"""The sliced cross-entropy itself."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...devices import planned_device
from ...introspect.checksums import Checksum, Comparisons, checksum, checksum_of_elements
from ...introspect.tensors import is_plain
from ...ir.errors import PlannerError
from ...sandbox.stand_ins import has_stand_ins
from ...torch_compat.autocast import autocast_ops, without_autocast
from ...torch_compat.modes import Unobserved
from ...torch_compat.ops import log_softmax_backward
from .deferred import Deferred
from .match import Link, LossCall

Route = tuple[tuple[bool, torch.dtype], ...]
"""From logits to log-probabilities: whether each op is the softmax, and the dtype it gives."""


class Source(NamedTuple):
    """Slices start from it again, so neither it nor what was made of it may change unseen."""

    tensor: Tensor
    checksum: Checksum | None
    of_result: Checksum | None = None

    @staticmethod
    def of(tensor: Tensor, result: Tensor | None = None) -> "Source":
        return Source(tensor, _checksum(tensor), _checksum(result))


def _checksum(tensor: Tensor | None, is_a_part: bool = False) -> Checksum | None:
    """Labels may be a part of a buffer that is being refilled, so only their elements count."""
    with Unobserved():
        if tensor is None or not is_plain(tensor) or has_stand_ins():
            return None
        if is_a_part:
            return checksum_of_elements(tensor.contiguous())
        return checksum(tensor.untyped_storage())


def _checksums(given: Sequence[Tensor | None]) -> list[Checksum | None]:
    return [_checksum(tensor, is_a_part=True) for tensor in given]


def _changed_unseen() -> PlannerError:
    return PlannerError(
        "The logits, labels or weights of a sliced cross-entropy were changed unseen (through "
        ".data, NumPy or a raw pointer). Discard this step's gradients. Make that change after "
        "backward, pin the loss to keep, or do not use sliced_loss."
    )


def default_rows(rows: int) -> int:
    return max(2, -(-rows // 32))


def slice_rows(wanted: int, aligned: int) -> int:
    """Never one row, whose sum several threads would share in another order."""
    return max(2, aligned, wanted // aligned * aligned)


def has_shifts(on_cpu: bool, rank: int) -> bool:
    """This kernel gives (x - max) - log(sum), so two numbers a row spare backward the sum."""
    return on_cpu and rank == 2


def why_not_sliced(call: LossCall, links: Sequence[Link[Any]]) -> str | None:
    """The trace and the run both ask this, so that a plan counts only on what will happen."""
    if call.refusal:
        return call.refusal
    if not (call.takes_logits or links):
        return "its log-probabilities are used elsewhere, or made in another module"
    route = route_of(call, links)
    if call.weight is not None and call.weight.dtype != route[-1][1] and not _widens(call):
        return "its class weights have another dtype"
    dtype = links[-1].source_dtype if links else call.scores.dtype
    if not (call.scores.is_cpu or agrees_with_torch(call, route, dtype)):
        return "a trial on this GPU gave other bits"
    return None


def sliced(call: LossCall, links: Sequence[Link[Source]], rows: int) -> Tensor:
    """The loss, for a call that `why_not_sliced` has nothing against."""
    source = links[-1].source if links else Source.of(call.scores)
    pairs = [(link.source.of_result, _checksum(link.result())) for link in links]
    for link in links:
        link.node.register_prehook(_refuse_second_use)
    unchanged = _Unchanged(source.checksum, source.tensor.untyped_storage().nbytes(), pairs)
    return _sliced(call, source.tensor, route_of(call, links), rows, unchanged)


class _Unchanged(NamedTuple):
    logits: Checksum | None
    nbytes: int
    pairs: list[tuple[Checksum | None, Checksum | None]]
    """Of each link's result: as it was made, and as the loss got it."""
    given: Sequence[Checksum | None] = ()
    """Of the target and the class weights."""

    def check(self, logits: Tensor, given: Sequence[Tensor | None]) -> None:
        # A hook of the user's may give back just the elements of a larger storage.
        now = _checksum(logits) if logits.untyped_storage().nbytes() == self.nbytes else None
        comparisons = Comparisons()
        others = zip(self.given, _checksums(given), strict=True)
        for first, second in (*self.pairs, (self.logits, now), *others):
            if first is not None and second is not None:
                comparisons.compare(first, second, _changed_unseen)


def _sliced(
    call: LossCall, logits: Tensor, route: Route, rows: int, unchanged: _Unchanged | None = None
) -> Tensor:
    if call.weight is not None:
        call = dataclasses.replace(call, weight=call.weight.to(route[-1][1]))
    with without_autocast() if _widens(call) else nullcontext():
        return _loss(call, logits.view(call.scores.shape), route, rows, unchanged)


def sliced_if_untrained(call: LossCall, rows: int | None) -> Tensor | None:
    """For evaluation, where no graph is made. None if it cannot be sliced."""
    if call.is_trained or why_not_sliced(call, ()):
        return None
    scores = call.scores
    logits = scores.copy.source_of(scores) if isinstance(scores, Deferred) else scores
    return _sliced(call, logits, route_of(call, ()), rows or default_rows(len(scores)))


def route_of(call: LossCall, links: Sequence[Link[Any]]) -> Route:
    route: Route = tuple((link.is_softmax, link.dtype) for link in reversed(links))
    dtype = call.scores.dtype
    dtype = torch.promote_types(dtype, torch.float32) if _widens(call) else dtype
    return (*route, (False, dtype), (True, dtype)) if call.takes_logits else route


def _widens(call: LossCall) -> bool:
    """The CPU's autocast runs all of cross-entropy in float32, and CUDA's only its reduction."""
    return (
        call.takes_logits
        and torch.is_autocast_enabled(call.scores.device.type)
        and torch.ops.aten.cross_entropy_loss.default
        in autocast_ops(planned_device(call.scores).autocast_key)
    )


def _loss(
    call: LossCall, logits: Tensor, route: Route, rows: int, unchanged: _Unchanged | None = None
) -> Tensor:
    ignored, weight = call.target == call.ignore_index, call.weight
    labels = call.target.masked_fill(ignored, 0)
    smoothed, rows = call.label_smoothing > 0, slice_rows(rows, call.aligned_rows)
    picked, row_sums = _Rows.apply(
        logits, labels.unsqueeze(1), call.target, weight, route, rows, smoothed, unchanged
    )

    only_class = -ignored.long()

    def reduce(values: Tensor, reduction: str) -> Tensor:
        return F.nll_loss(values, only_class, ignore_index=-1, reduction=reduction)

    if weight is None:
        loss = reduce(picked, call.reduction)
    else:
        row_weights = weight[labels].unsqueeze(1)
        loss = reduce(picked * row_weights, "sum" if call.reduction == "mean" else call.reduction)
        if call.reduction == "mean":
            loss = loss / reduce(-row_weights, "sum")
    if not smoothed:
        return loss
    spread = (-row_sums).masked_fill(ignored, 0)
    if call.reduction != "none":
        spread = spread.sum()
    if call.reduction == "mean":
        spread = spread / ((~ignored).sum() if weight is None else _counted(weight, call, ignored))
    return (1 - call.label_smoothing) * loss + spread * (call.label_smoothing / logits.shape[1])


def _counted(weight: Tensor, call: LossCall, ignored: Tensor) -> Tensor:
    return weight[call.target[~ignored]].sum()


class _Rows(torch.autograd.Function):
    """Each row's log-probability of its label, and the weighted sum of all its others too."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        target: Tensor,
        weight: Tensor | None,
        route: Route,
        rows: int,
        smoothed: bool,
        unchanged: _Unchanged | None,
    ) -> tuple[Tensor, Tensor | None]:
        given = target, weight
        if weight is not None:
            weight = weight.view(1, -1, *[1] * (logits.dim() - 2))
        ctx.route, ctx.rows = route, rows
        ctx.check = unchanged and unchanged._replace(given=_checksums(given)).check
        by_shifts = has_shifts(planned_device(logits).kind.is_host, logits.dim())
        by_shifts = by_shifts and logits.element_size() <= 4
        by_shifts = by_shifts and all(dtype is torch.float32 for _, dtype in route)
        picked, sums, shifts = [], [], []
        with without_autocast():
            for part in _slices(len(logits), rows):
                scores = _log_probabilities(logits[part], route)
                picked.append(scores.gather(1, labels[part]))
                if by_shifts:
                    shifts.append(torch.stack([logits[part].amax(1).float(), scores.amax(1)], 1))
                if smoothed:
                    sums.append((scores if weight is None else scores * weight).sum(1))
                del scores
            all_shifts = torch.cat(shifts) if by_shifts else None
            ctx.save_for_backward(logits, labels, weight, all_shifts, *given)
            return torch.cat(picked), torch.cat(sums) if smoothed else None

    @staticmethod
    def backward(ctx: Any, of_picked: Tensor, of_sums: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise PlannerError(
                "A sliced cross-entropy cannot be differentiated twice with the same bits. "
                "Pin it to keep, or do not use sliced_loss."
            )
        logits, labels, weight, shifts, *given = ctx.saved_tensors
        if ctx.check:
            ctx.check(logits, given)
        gradient = logits.new_empty(logits.shape)

        def of_scores(part: slice, scores: Tensor) -> Tensor:
            found = scores.new_zeros(scores.shape).scatter_(1, labels[part], of_picked[part])
            if of_sums is not None:
                of_row = of_sums[part].unsqueeze(1)
                found += of_row if weight is None else of_row * weight
            return found

        def directly(part: slice) -> None:
            if shifts is None:
                scores = _log_probabilities(logits[part], ctx.route)
            else:
                scores = (logits[part] - shifts[part, :1]).add_(shifts[part, 1:]).contiguous()
            arguments = of_scores(part, scores), scores, 1, scores.dtype
            if scores.dtype == gradient.dtype:
                log_softmax_backward(*arguments, out=gradient[part])
            else:
                gradient[part] = log_softmax_backward(*arguments)

        def through_casts(part: slice) -> None:
            leaf = logits[part].detach().requires_grad_()
            with torch.enable_grad():
                scores = _log_probabilities(leaf, ctx.route)
            gradient[part] = torch.autograd.grad(scores, leaf, of_scores(part, scores))[0]

        is_cast = shifts is None and any(dtype != logits.dtype for _, dtype in ctx.route)
        with without_autocast():
            for part in _slices(len(logits), ctx.rows):
                (through_casts if is_cast else directly)(part)
        return gradient, *[None] * 7


def _log_probabilities(tensor: Tensor, route: Route) -> Tensor:
    for is_softmax, dtype in route:
        tensor = tensor.log_softmax(1, dtype) if is_softmax else tensor.to(dtype)
    return tensor


def _slices(total: int, rows: int) -> Iterator[slice]:
    """A single row that is left over joins the last slice."""
    starts = range(0, max(1, total - 1), rows)
    return map(slice, starts, (*starts[1:], total))


def _refuse_second_use(gradients: Any) -> None:
    raise PlannerError(
        "The upcast logits or log-probabilities of a sliced cross-entropy are also differentiated "
        "elsewhere, so their gradients would be summed at another precision. Plan again with the "
        "loss_fn that training uses, or do not use sliced_loss."
    )


_TRIAL_ROWS = 19
_AGREES: dict[tuple[Any, ...], bool] = {}


def agrees_with_torch(call: LossCall, route: Route, dtype: torch.dtype) -> bool:
    """Try the form once on a few random rows: a GPU's kernels vary by model and release."""
    device, rest = call.scores.device, [min(n, 5) for n in call.scores.shape[2:]]
    classes, autocast = call.scores.shape[1], torch.is_autocast_enabled(device.type)
    form = (device, classes, len(rest), dtype, route, call.reduction, call.weight is None, autocast)
    if form not in _AGREES:
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.inference_mode(False), torch.enable_grad(), Unobserved(), unhooked:
            made_up: Any = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
            logits = torch.randn(_TRIAL_ROWS, classes, *rest, **made_up).to(device, dtype)
            target = torch.randint(classes, (_TRIAL_ROWS, *rest), **made_up).to(device)
            trial = dataclasses.replace(call, scores=logits, target=target, label_smoothing=0.0)
            loss_fn = F.cross_entropy if call.takes_logits else F.nll_loss
            scores = _log_probabilities(
                logits.requires_grad_(), route[: len(route) - 2 * call.takes_logits]
            )
            theirs = loss_fn(
                scores,
                target,
                call.weight,
                ignore_index=call.ignore_index,
                reduction=call.reduction,
            )
            pairs = [
                (loss, *torch.autograd.grad(loss.sum(), logits))
                for loss in (theirs, _loss(trial, logits, route, 2))
            ]
            _AGREES[form] = all(map(torch.equal, *pairs))
    return _AGREES[form]
