"""What the loop has on the device beside a call. No trace shows it, so it is added to a plan."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from passes.ir.graph import NEVER, storages_in
from passes.lower import SearchSpace
from passes.simulate import Solution

GUESSED_GRAPHS = 3
"""How many other calls are taken to share a backward, until one has shown their number."""

_OF_A_GRAPH = ("inputs", "activations", "held output")
_RESIDENT = ("parameters", "buffers", "optimizer state", "gradients", "communication")


@dataclass(frozen=True)
class Surroundings:
    buffer_bytes: int = 0
    state_bytes: int = 0
    output_bytes: int = 0
    """These three are totals, of which a plan counts a part itself."""
    other_bytes: int = 0
    graphs_in_forward: int = 0
    graphs_in_backward: int = 0
    """These two count the graphs of other calls."""
    backward_bytes: int = 0
    """The most that the backward of any such call takes, besides the graphs."""

    @property
    def graphs(self) -> int:
        return max(self.graphs_in_forward, self.graphs_in_backward)


class Phases(NamedTuple):
    forward: int
    backward: int
    update: int


class Needs(NamedTuple):
    """What of a solution decides how it does in other surroundings. All are bytes."""

    varying: int
    """The most of its peak that grows with the step."""
    buffers: int
    state: int
    outputs: int
    graph: int
    """What one call holds from its forward to its backward."""
    backward: int
    """The peak of its backward, without that."""
    with_gradients: int
    """The same, if another call's backward has made all gradients before."""

    def beside(self, around: Surroundings) -> dict[str, Phases]:
        """By kind, what the surroundings add."""

        def throughout(nbytes: int) -> Phases:
            return Phases(*[max(0, nbytes)] * 3)

        in_backward = 0
        if others := around.graphs_in_backward:
            # The newest graph goes first. The next finds one graph less, and all gradients.
            most = max(self.backward, self.with_gradients - self.graph, around.backward_bytes)
            in_backward = others * self.graph + most - self.backward
        in_forward = around.graphs * self.graph
        return {
            "buffers": throughout(max(0, around.buffer_bytes - self.buffers) + around.other_bytes),
            "optimizer state": throughout(around.state_bytes - self.state),
            "held output": Phases(max(0, around.output_bytes - self.outputs), 0, 0),
            "activations": Phases(in_forward, in_backward, 0),
        }

    def in_all(self, around: Surroundings) -> Phases:
        return Phases(*map(sum, zip(*self.beside(around).values(), strict=True)))


def needs_of(solution: Solution, space: SearchSpace, buffer_bytes: int) -> Needs:
    solution = solution.with_beside({})
    trace, kinds, profile = solution.lowered.trace, solution.by_kind(), solution.profile
    turn = min(trace.backward_start, len(profile) - 1)
    graph = sum(int(kinds[kind][turn]) for kind in _OF_A_GRAPH if kind in kinds)
    gradients = kinds.get("gradients", np.zeros_like(profile))
    sizes = [spec.dense_bytes for spec in trace.trained.values()]
    early = profile - (gradients - gradients[0]) + sum(sizes) + max(sizes, default=0)
    made = (s for s in storages_in(trace.graph) if s.made_by_step and s.born < trace.forward_end)
    lasting = solution.lowered.lasting
    sent = {lasting.names[number] for number in solution.moved} if lasting else set()
    outputs = (s for s in made if s.freed == NEVER and s.kind == "activations")
    return Needs(
        varying=int(np.max(sum(own for kind, own in kinds.items() if kind not in _RESIDENT))),
        buffers=buffer_bytes,
        state=space.optimizer.state_bytes,
        outputs=sum(s.nbytes for s in outputs if s.group not in sent),
        graph=graph,
        backward=int(profile[trace.forward_end : -1].max(initial=0)) - graph,
        with_gradients=int(early[trace.forward_end : -1].max(initial=0)) - graph,
    )


def in_surroundings(solution: Solution, needs: Needs, around: Surroundings) -> Solution:
    end, op_count = solution.lowered.trace.forward_end, len(solution.profile)
    lengths = end, op_count - 1 - end, 1
    beside = {k: np.repeat(own, lengths) for k, own in needs.beside(around).items() if any(own)}
    return solution.with_beside(beside)
