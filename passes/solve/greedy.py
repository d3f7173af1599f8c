"""Choices and a bound that need no solver, for large spans and for when time has run out."""

import math

import networkx as nx

from ..ir.actions import KEEP, Choice, Choices
from ..ir.problem import Problem
from ..simulate.references import simulate

_SMALL = 0.001


def least_seconds(problem: Problem, op_index: int, excess: int) -> float:
    """To take `excess` bytes off `op_index`, if nodes could be split and needed no inputs."""
    offers = []
    for node in problem.nodes:
        value = problem.values[node.final]
        if len(node.allowed) > 1 and value.until <= op_index < max(node.releases, default=0):
            seconds = [p.seconds[1] for p in node.packed_costs if p.action in node.allowed]
            if node.can_replay:
                op = problem.ops[value.op]
                seconds.append(op.seconds / len(op.results))
            offers.append((min(seconds) / max(1, node.nbytes), node.nbytes))
    total = 0.0
    for price, nbytes in sorted(offers):
        total += price * max(0, min(nbytes, excess))
        excess -= nbytes
    return total


def greedy_front(problem: Problem) -> list[Choices]:
    """For when time has run out: recompute what is cheaper per byte than each of a few prices."""
    prices = sorted(set(_seconds_per_byte(problem).values()))
    return [drop_everything(problem, True, price) for price in prices[:: 1 + len(prices) // 5]]


def with_the_rest_on_the_host(problem: Problem, choices: Choices) -> Choices:
    """Send away what these choices keep for backward, unless it is small."""
    needed = [n for n in simulate(problem, choices).needed if choices[n].action is KEEP]
    least = _SMALL * max((problem.nodes[number].nbytes for number in needed), default=0)
    sent = list(choices)
    for number in (number for number in needed if problem.nodes[number].nbytes >= least):
        for action in (action for action in problem.nodes[number].allowed if action.uses_host):
            sent[number] = Choice(action)
    return tuple(sent)


def _seconds_per_byte(problem: Problem) -> dict[int, float]:
    prices: dict[int, float] = {}
    for value in problem.values:
        node = problem.nodes[value.node]
        if node.can_replay:
            seconds = problem.ops[value.op].seconds + 2 * problem.record_seconds
            prices[value.node] = prices.get(value.node, 0) + seconds / max(1, node.nbytes)
    return prices


def drop_everything(problem: Problem, replays: bool, most_per_byte: float = math.inf) -> Choices:
    """Replay, or else pack, wherever that is allowed and leads to a save. Needs no solver."""
    prices = _seconds_per_byte(problem)
    choices = list(problem.keep_unless_pinned())
    needs: nx.DiGraph[int] = nx.empty_graph(len(problem.values), nx.DiGraph)
    cheap = {
        number: action
        for number, node in enumerate(problem.nodes)
        for action in reversed(node.allowed)
        if action is not KEEP and action.replays == replays
        if prices.get(number, 0) <= most_per_byte
    }
    for number, value in enumerate(problem.values):
        if replays and value.node in cheap:
            needs.add_edges_from((number, read) for read in problem.ops[value.op].reads)
    for layer in nx.bfs_layers(needs, [node.final for node in problem.nodes if node.releases]):
        for node in cheap.keys() & (problem.values[number].node for number in layer):
            choices[node] = Choice(cheap[node])
    return tuple(choices)
