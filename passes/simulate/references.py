"""Play a set of choices over a problem, counting references as the runtime's objects do.

It knows nothing of the solver's models. Its peak is the one that a plan reports.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ir.actions import KEEP, Choices, SavedTensorAction
from ..ir.problem import PackedCost, Problem

_RELEASE, _EVICT, _UNPACK = range(3)


class Lifetime(NamedTuple):
    """Bytes that the plan holds on the device from `start` to just before `end`."""

    nbytes: int
    start: int
    end: int
    node: int = -1


@dataclass
class Outcome:
    lifetimes: list[Lifetime]
    seconds: float
    """Added to the step."""
    runs: Counter[int]
    """How often each op is replayed."""
    needed: set[int]
    """The nodes that backward reads, itself or through a replay."""
    op_count: int
    fetches: list[tuple[int, int]] = field(default_factory=list)
    """Op index and value of each copy back from the host."""
    fetch_seconds: float = 0.0
    """For how long those copies take the link."""
    host_bytes: int = 0
    taped: list[int] = field(default_factory=list)
    records: int = 0
    """The ops that are replayed, and the masks. A mask is one, however many ops have made it."""
    watched: dict[SavedTensorAction, str] = field(default_factory=dict)
    """A module call whose start the action's packer has to see."""

    def profile(self) -> NDArray[np.int64]:
        """Bytes at each op, on top of what no decision changes."""
        changes = np.zeros(self.op_count + 2, np.int64)
        if self.lifetimes:
            flat = np.fromiter(chain.from_iterable(self.lifetimes), np.int64)
            nbytes, starts, ends, _ = flat.reshape(-1, len(Lifetime._fields)).T
            np.add.at(changes, starts, nbytes)
            np.subtract.at(changes, ends, nbytes)
        return np.cumsum(changes[: self.op_count])


def simulate(problem: Problem, choices: Choices) -> Outcome:
    return _Simulation(problem, choices).run()


class _Simulation:
    def __init__(self, problem: Problem, choices: Choices) -> None:
        self.problem, self.choices = problem, choices
        self.outcome = Outcome([], 0.0, Counter(), set(), problem.op_count)
        self.sizes = [problem.nodes[value.node].nbytes for value in problem.values]
        self.value_refs = [1] * len(problem.values)  # Python's own, until `Value.until`.
        self.op_refs: dict[int, int] = defaultdict(int)
        self.on_tape: set[int] = set()
        self.packed: dict[int, PackedCost] = {}
        self.fetched: list[tuple[int, PackedCost]] = []
        self.forgotten: dict[int, int] = {}  # Value -> when its packed form is freed.
        self.resident: dict[int, int] = {}  # Value -> the op index from which it costs memory.

        for number, value in enumerate(problem.values):
            action = choices[value.node].action
            if action is KEEP:
                self.resident[number] = value.until
            elif packed_cost := problem.nodes[value.node].packed_cost(action, number):
                self.packed[number] = packed_cost
            else:
                self.on_tape.add(number)
                self.op_refs[value.op] += 1
        self.packed_saves = {
            node.final: self.packed[node.final]
            for node in problem.nodes
            if node.releases and node.final in self.packed
        }
        """These are packed even if backward never asks for them."""
        self.outcome.taped = sorted(self.op_refs)
        for op in self.op_refs:
            for read in problem.ops[op].reads:
                self.value_refs[read] += 1

    def run(self) -> Outcome:
        problem, refs = self.problem, self.value_refs
        events = [(value.until, _RELEASE, number) for number, value in enumerate(problem.values)]
        for number, node in enumerate(problem.nodes):
            for op_index in node.releases:
                refs[node.final] += 1
                self.outcome.needed.add(number)
                events.append((op_index, _RELEASE, node.final))
            for op_index in node.unpacks:
                events.append((op_index, _UNPACK, node.final))
            if node.evictions and self.choices[number].action is not KEEP:
                events += [(op_index, _EVICT, node.final) for op_index in node.evictions]
        for op_index, event, value in sorted(events):
            if event == _RELEASE and refs[value] > 1:  # Most events free nothing.
                refs[value] -= 1
            elif event == _RELEASE:
                self._release([value], op_index)
            elif event == _EVICT:
                self._evict(value, op_index)
            elif value not in self.resident:
                self._rebuild(value, op_index)
        self._price_the_forward()
        self._price_the_packing()
        return self.outcome

    def _price_the_forward(self) -> None:
        problem, outcome = self.problem, self.outcome
        replay_inputs = {read for op in outcome.runs for read in problem.ops[op].reads}
        outcome.seconds += len(self.op_refs) * problem.record_seconds
        for node, choice in zip(problem.nodes, self.choices, strict=True):
            outcome.seconds += node.watch_seconds if choice.action is not KEEP else 0
            ends_a_region = node.releases and node.final not in replay_inputs
            if choice.action.replays and ends_a_region:
                outcome.seconds += problem.region_seconds

    def _price_the_packing(self) -> None:
        problem, outcome = self.problem, self.outcome
        packed = self.packed_saves | dict(self.fetched)
        outcome.records = len(outcome.runs) + sum(not each.host_bytes for each in packed.values())
        on_host: list[tuple[int, int]] = []
        for value, packed_cost in packed.items():
            born = problem.values[value].born
            if nbytes := packed_cost.host_bytes:
                on_host += (born, nbytes), (self.forgotten[value], -nbytes)
            if packed_cost.scratch_bytes[0]:
                outcome.lifetimes.append(Lifetime(packed_cost.scratch_bytes[0], born, born + 1))
        outcome.host_bytes = max(accumulate(change for _, change in sorted(on_host)), default=0)
        for way, packed_costs in enumerate((packed.values(), [each for _, each in self.fetched])):
            busy = sum(packed_cost.link_seconds[way] for packed_cost in packed_costs)
            outcome.seconds += sum(packed_cost.seconds[way] for packed_cost in packed_costs)
            outcome.seconds += max(0.0, busy - problem.hidden_seconds[way])

    def _hold(self, nbytes: int, start: int, end: int, node: int = -1) -> None:
        if start < end:
            self.outcome.lifetimes.append(Lifetime(nbytes, start, end, node))

    def _release(self, waiting: list[int], op_index: int) -> int:
        """Drop one reference to each of these values, and return the bytes that this frees."""
        freed, refs = 0, self.value_refs
        while waiting:
            value = waiting.pop()
            refs[value] -= 1
            if refs[value]:
                continue
            if value in self.resident:
                start, nbytes = self.resident.pop(value), self.sizes[value]
                self._hold(nbytes, start, op_index, self.problem.values[value].node)
                freed += nbytes if start <= op_index else 0
            if value in self.on_tape or value in self.packed:
                freed += self._forget_recipe(value, op_index, waiting)
        return freed

    def _evict(self, value: int, op_index: int) -> None:
        if value in self.resident and (value in self.on_tape or value in self.packed):
            node = self.problem.values[value].node
            self._hold(self.sizes[value], self.resident.pop(value), op_index, node)

    def _forget_recipe(self, number: int, op_index: int, released: list[int]) -> int:
        value = self.problem.values[number]
        if packed_cost := self.packed.pop(number, None):
            self.forgotten[number] = op_index
        if packed_cost and packed_cost.device_bytes:
            self._hold(packed_cost.device_bytes, value.born, op_index, value.node)
            return packed_cost.device_bytes
        if number in self.on_tape:
            self.on_tape.remove(number)
            self.op_refs[value.op] -= 1
            if not self.op_refs[value.op]:
                op = self.problem.ops[value.op]
                self._hold(op.tape_bytes, op.op_index, op_index)
                released += op.reads
        return 0

    def _rebuild(self, target: int, op_index: int) -> None:
        """One replay. What it leaves behind counts from the next op. Its own peak is a spike."""
        problem, outcome, sizes = self.problem, self.outcome, self.sizes
        resident, on_tape = self.resident, self.on_tape
        ops, uses = self._ops_leading_to(target)
        stages = 0, self.choices[problem.values[target].node].stage
        evictions = problem.nodes[problem.values[target].node].evictions
        keeps_graph = bool(evictions) and op_index < evictions[-1]
        in_passing: set[int] = set()
        level = spike = 0

        def place(value: int) -> int:
            """Let a fresh value that has a recipe stay, pass or go. Returns the bytes freed."""
            if value in resident:
                return sizes[value]
            node = problem.values[value].node
            may_stay = problem.nodes[node].final == value and self.choices[node].stage in stages
            if may_stay and keeps_graph and problem.nodes[node].releases:
                resident[value] = op_index + 1  # Its recipe stays too.
                return 0
            if may_stay and not keeps_graph:
                resident[value] = op_index + 1
                released: list[int] = []
                freed = self._forget_recipe(value, op_index + 1, released)
                return freed + self._release(released[::-1], op_index + 1)
            if uses[value]:
                in_passing.add(value)
                return 0
            return sizes[value]

        def fetch(value: int) -> None:
            nonlocal level, spike
            packed_cost = self.packed[value]
            self.fetched.append((value, packed_cost))
            if packed_cost.host_bytes:
                outcome.fetches.append((op_index, value))
                outcome.fetch_seconds += packed_cost.link_seconds[1]
            spike = max(spike, level + sizes[value] + packed_cost.scratch_bytes[1])
            level += sizes[value] - place(value)

        if target in self.packed:
            fetch(target)
        for number in ops:
            op = problem.ops[number]
            for read in op.reads:
                outcome.needed.add(problem.values[read].node)
                if read not in resident and read not in in_passing:
                    fetch(read)
                uses[read] -= 1
            results = op.results
            for result in results:
                level += sizes[result]
            done = [read for read in in_passing.intersection(op.reads) if not uses[read]]
            for old, _ in op.overwrites:
                if old in done:  # An op that works in place takes over an input that is to go.
                    done.remove(old)
                    in_passing.remove(old)
                    level -= sizes[old]
            spike = max(spike, level + op.scratch_bytes + op.tape_bytes)
            for read in done:
                in_passing.remove(read)
                level -= sizes[read]
            for result in results:
                # One that was packed comes back from there, even if its op runs again.
                level -= place(result) if result in on_tape else sizes[result]
            outcome.seconds += op.seconds + problem.record_seconds
            outcome.runs[number] += 1
        self._hold(spike, op_index, op_index + 1)

    def _ops_leading_to(self, target: int) -> tuple[list[int], dict[int, int]]:
        ops: set[int] = set()
        uses: dict[int, int] = defaultdict(int)
        missing = [target]
        for value in missing:
            if value in self.on_tape and (op := self.problem.values[value].op) not in ops:
                ops.add(op)
                for read in self.problem.ops[op].reads:
                    uses[read] += 1
                    if read not in self.resident:
                        missing.append(read)
        return sorted(ops), uses
