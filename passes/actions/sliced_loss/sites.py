"""Note each cross-entropy of a traced step, with the ops that slicing it would replace."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ...introspect.tensors import shape_of
from ...ir.graph import Storage, is_written, ops_of, readers_of
from ...ir.names import module_of, node_name
from ...ir.transforms import Matcher
from ...torch_compat.autograd import next_sequence_number, sequence_number
from ...torch_compat.modes import without_function_modes
from .deferred import is_upcast
from .kernel import route_of, why_not_sliced
from .match import LABEL, Link, LossCall, Origins, loss_call

if TYPE_CHECKING:
    from ...trace.observer import Observer
    from ...trace.tracer import FinishedStep


@dataclass
class LossSite:
    """One call of cross-entropy."""

    name: str
    in_forward: bool
    forward: range
    shape: tuple[int, ...]
    needs_softmax: bool
    smooths_by_weight: bool
    itemsize: int
    """Of the widest dtype that a slice is computed in."""
    aligned_rows: int
    """Slices start at multiples of this."""
    logits: Storage | None
    """The storage from which a slice would start."""
    refusal: str | None
    """Why it cannot be sliced."""
    redone: list[Storage] = field(default_factory=list)
    """The results of the upcast and `log_softmax` between those logits and the call."""
    backwards: list[list[int]] = field(default_factory=list)
    """Its op indices in each backward pass."""
    upcast: str = ""
    """The node of an upcast that nothing but the loss reads, so that slicing spares it."""


class LossSites(Matcher):
    def __init__(self, observer: "Observer") -> None:
        self._observer, self._scopes = observer, observer.scopes
        # Only a record is held, so that the trace's lifetimes stay Python's own.
        self.origins = Origins(
            lambda source, _: (observer.builder.record_of(source), observer.builder.op_index)
        )
        self._upcasts: set[Storage] = set()
        self._found: list[tuple[LossSite, range, list[Link[tuple[Storage, int]]]]] = []

    def on_call(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if call := loss_call(func, args, kwargs):
            with self._around(call):
                return run()
        self.origins.note(func, args, kwargs, result := run())
        if is_upcast(func, args, kwargs):
            self._upcasts.add(self._observer.builder.record_of(result))
        return result

    def _outside_name(self) -> str:
        return f"loss_fn's {self._scopes.name_op(LABEL)}"

    @contextmanager
    def _around(self, call: LossCall) -> Iterator[None]:
        observer, scopes, scores = self._observer, self._scopes, call.scores
        in_forward = observer.builder.phase == "forward"
        name = (
            node_name(scopes.current, scopes.name_op(LABEL)) if in_forward else self._outside_name()
        )
        links = self.origins.take(call)
        refusal = why_not_sliced(call, links) if call.is_trained else "it needs no gradient"
        first_op, first_node = observer.builder.op_index, next_sequence_number()
        # Its weighted, smoothed form also gives other bits under a dispatch mode.
        with observer.unrecorded("it is part of a cross-entropy"):
            yield
        with without_function_modes():
            site = LossSite(
                name=name,
                in_forward=in_forward,
                forward=range(first_op, observer.builder.op_index),
                shape=shape_of(scores),
                needs_softmax=not call.takes_logits,
                smooths_by_weight=call.label_smoothing > 0 and call.weight is not None,
                itemsize=max((dtype.itemsize for _, dtype in route_of(call, links)), default=0),
                aligned_rows=call.aligned_rows,
                logits=None if refusal else observer.builder.record_of(scores),
                refusal=refusal,
            )
        self._found.append((site, range(first_node, next_sequence_number()), links))

    def finish(self, step: "FinishedStep") -> list[LossSite]:
        nodes, runs = step.backward.nodes, step.backward.runs
        users = Counter(parent for node in nodes for parent, _ in node.next_functions)
        for site, created, links in self._found:
            own = [node for node in nodes if sequence_number(node) in created]
            bypassed = (
                self._follow(site, min(own, key=sequence_number), links, users) if own else []
            )
            numbers = {sequence_number(node) for node in (*own, *bypassed)}
            ran = (at for at, run in enumerate(runs) if run.number in numbers)
            for _, group in groupby(ran, lambda at: runs[at].backward):
                *first, last = group
                # The sums of gradients that follow a node belong to it, except after the last.
                op_indices = [t for at in first for t in range(runs[at].start, runs[at + 1].start)]
                op_indices += range(runs[last].start, runs[last].end)
                site.backwards += filter(None, [op_indices])
            site.refusal = site.refusal or self._refusal(site)
            if site.in_forward and not site.refusal and self._only_the_loss_reads(site):
                site.upcast = site.redone[0].name
        return [site for site, _, _ in self._found]

    def _follow(
        self, site: LossSite, node: Any, links: list[Link[tuple[Storage, int]]], users: Counter[Any]
    ) -> list[Any]:
        """Tie the site to the earliest logits that no other gradient reaches on the way."""
        bypassed, path = [], []
        for link in links:
            while node is not link.node and users[node := node.next_functions[0][0]] == 1:
                path.append(node)
            # Three gradients into the logits could be summed in another order.
            crowded = users[link.node.next_functions[0][0]] > 2
            if node is not link.node or users[node] != 1 or crowded or is_written(*link.source):
                break
            site.redone += filter(None, [site.logits])
            if site.in_forward:  # The run must see this call too, in whichever module makes it.
                self._observer.intercepted.add(
                    module_of(ops_of(self._observer.builder.graph)[link.source[1] - 1].scope)
                )
            site.logits, bypassed = link.source[0], list(path)
        return bypassed

    def _only_the_loss_reads(self, site: LossSite) -> bool:
        if len(site.redone) != 1 or (upcast := site.redone[0]) not in self._upcasts:
            return False
        is_shared = any(op.op_index not in site.forward for op in readers_of(upcast))
        return upcast.freed <= site.backwards[0][0] and not (is_shared or upcast.no_recompute)

    def _refusal(self, site: LossSite) -> str | None:
        if not site.backwards:
            return "no gradient flows through it"
        if site.needs_softmax and not site.redone:
            return "its log-probabilities are used elsewhere, or made in another module"
        if site.logits and is_written(site.logits, site.forward.start):
            return "its logits are changed in place afterwards"
        return None
