"""One traced step: a `torch.fx` graph, with our records in `node.meta`.

A placeholder is a storage that no op makes, in `meta["storage"]`. Every other graph node has an
`Op` in `meta["op"]` and, once annotated, a `Cost` in `meta["cost"]`. Its results are the storages
that it makes or writes, and its arguments are the graph nodes that last wrote what it reads. Those
edges are the only record of the data flow.

Time is counted in ops: a kernel, autograd asking for a saved tensor, or FSDP taking a buffer. Views
are left out. A storage lives from the op index `born` to just before `freed`, as it would if
autograd saved nothing. Its `saves` say how much longer autograd needs it.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import fx

from cost_models.call import Call, TensorSpec

if TYPE_CHECKING:
    from ..torch_compat.compiler import Compilations
    from .transforms import Transform

NEVER = sys.maxsize
REBOUND = "the forward assigns to a tensor's .data"

Kind = Literal[
    "parameters", "buffers", "inputs", "activations", "gradients", "temporaries", "communication"
]


@dataclass(slots=True)
class Save:
    packed: int
    in_forward: bool
    released: int = NEVER
    unpacked: list[int] = field(default_factory=list)
    order: int = 0
    """Among the saves of the step."""
    is_retained: bool = False
    """It stands for the copy that a backward pass got, and that pass keeps the graph."""


def count_of(saves: Iterable[Save]) -> int:
    """The copy that backward gets has a record of its own, but is the same save."""
    return len({(save.packed, save.order) for save in saves})


@dataclass(slots=True, eq=False)
class Storage:
    nbytes: int
    kind: Kind
    born: int = 0
    freed: int = NEVER
    name: str = ""
    saves: list[Save] = field(default_factory=list)
    made_by_step: bool = False
    must_keep: str | None = None
    """Why it can be neither recomputed nor offloaded."""
    no_recompute: str | None = None
    max_bytes: int | None = None
    """Set where the size depends on the data: its bound, or `NEVER` if there is none."""
    routing_depth: int = 0
    """There, how many ops with such a size lead to it in a row. A layer's experts are as deep."""
    rebound: int | None = None
    """The op index at which a tensor that viewed it was given other `data`."""
    is_exposed: bool = False
    """Python has taken its pointer, or has given it to NumPy."""
    on_context: bool = False
    """A custom Function keeps it as an attribute, so it lives as long as the loss does."""
    group: str = ""
    """Set by a transform that decides on it together with others, which all outlive the step."""
    settled: int = 0
    """The op index from which that transform could move it."""
    requested_bytes: int = 0
    """Set where `nbytes` becomes what the allocator hands out."""
    node: fx.Node = field(init=False, repr=False)
    """The op that makes it, or its placeholder."""


Edge = tuple[fx.Node, int]
"""A graph node, and the position of one of its results."""


@dataclass(slots=True, eq=False)
class Op:
    call: Call | None
    scope: str
    writes: tuple[Storage, ...] = ()
    makes: tuple[Storage, ...] = ()
    refusal: str | None = None
    tape_bytes: int = 0
    """What its tape entry would copy: a generator's state, and small constants."""
    rng_bytes: int = 0
    """The tape reads its generator's state once more while it runs, to see who else has drawn."""
    scratch_bytes: int = 0
    """Found while tracing, where no cost model could know."""
    line: str = ""
    """Where in the user's source it was called."""
    side_stream: bool = False
    """It ran on another stream than the step's."""
    sequence_number: int = -1
    """That of autograd's newest node when it ran, which is its own if it has one."""
    operands: tuple[tuple[int, int], ...] = ()
    """For each tensor in its call, the position of its storage in `reads`, and its offset there."""
    is_backward: bool = False
    is_compiled: bool = False
    """It ran within a call of compiled code, where no function mode of ours is on."""
    is_merged: bool = False
    """A transform does its work as a part of a later op."""
    op_index: int = 0
    node: fx.Node = field(init=False, repr=False)

    @property
    def reads(self) -> tuple[Storage, ...]:
        return tuple([results_of(source)[position] for source, position in edges_into(self.node)])


class Cost(NamedTuple):
    bytes: int = 0
    """Of the storages that the op makes."""
    flops: int = 0
    seconds: float = 0.0
    scratch_bytes: int = 0
    replay_seconds: float = 0.0
    replay_bytes: int = 0
    """What the tape holds for a cheaper replay."""


class GradFn(NamedTuple):
    name: str
    can_replay: bool
    """The module's graph holds all that it takes to make this node's result again."""


class ModuleCall(NamedTuple):
    path: str
    kind: str
    """Its class."""
    op_indices: range
    parent: int
    """The position of the call around it, or -1."""
    movable: tuple[Storage, ...]
    """Its positional inputs, if `save_on_cpu` would give them back as they are."""
    grad_fns: Mapping[int, GradFn] | None = None
    """By sequence number, the autograd nodes that a plan can name. None if its outputs do not lead
    to all that it saves."""


class GraphSize(NamedTuple):
    """How large a step's forwards are, as far as their autograd graphs show."""

    nodes: int = 0
    total_bytes: int = 0
    widest_bytes: int = 0
    """These two are of the nodes' results."""
    unfolded_bytes: int = 0
    """The most that a convolution copies its input out to."""

    def plus(self, sizes: Sequence[int], unfolded_bytes: int) -> GraphSize:
        return GraphSize(
            self.nodes + len(sizes),
            self.total_bytes + sum(sizes),
            max(self.widest_bytes, max(sizes, default=0)),
            max(self.unfolded_bytes, unfolded_bytes),
        )


class Forward(NamedTuple):
    """A stretch of the step in which a plan acts. `introspect.forwards` says where they lie."""

    op_indices: range
    backward_start: int


@dataclass
class Trace:
    graph: fx.Graph
    forward_end: int
    """The first op after the model has returned."""
    backward_start: int
    """Of the backward that the loop then runs, if any."""
    forwards: list[Forward]
    trained: dict[int, TensorSpec]
    """By its id, each parameter that got a gradient, or this rank's shard of it."""
    updates: Mapping[Any, list[Storage]]
    """By optimizer, the temporaries of each step that it takes before backward has ended."""
    unhooked: list[str]
    """Modules that cannot run under saved-tensor hooks."""
    intercepted: list[str]
    """Modules that make a call which the runtime must see before it is decomposed."""
    compiled: list[str]
    """Modules that ran in their compiled form."""
    compiled_calls: int
    """Of those, and of compiled functions."""
    compiled_graphs: Mapping[str, bool]
    """By its digest, whether each of Inductor's graphs has sizes among its inputs."""
    notes: list[str]
    graph_size: GraphSize
    sparse_rows: dict[int, int]
    """By the id of each parameter whose gradient is sparse, how many entries that has."""
    calls: list[ModuleCall]
    matches: dict[Transform, Any]
    """What each transform's matcher found."""
    wrapped: list[str]
    """Modules that ran inside a transform's wrapper."""
    replaces_checkpointing: bool
    """It ran without the checkpointing that was switched on in the model."""
    calls_backward: bool = False
    has_forward_in_backward: bool = False
    streams: int = 1
    """How many there are. Libraries keep a workspace for each."""
    wrapped_seconds: float = 0.0
    """The part of its ops' time that those wrappers cause."""
    added_seconds: float = 0.0
    """All that transforms add to the step."""
    added_host_bytes: int = 0
    needs_recorder: bool = False
    """For a transform's sake, even if no node is dropped."""
    compilations: Compilations | None = None
    rewritten: dict[Any, Trace] = field(default_factory=dict, init=False, repr=False)
    """A cache of what transforms make of it, by their variant."""


def op_nodes(graph: fx.Graph) -> list[fx.Node]:
    """In the order in which they ran."""
    return [node for node in graph.nodes if node.op == "call_function"]


def ops_of(graph: fx.Graph) -> list[Op]:
    return [node.meta["op"] for node in op_nodes(graph)]


def forward_ops(trace: Trace) -> list[Op]:
    ops = ops_of(trace.graph)
    return [ops[op_index] for forward in trace.forwards for op_index in forward.op_indices]


def forward_at(trace: Trace, op_index: int) -> Forward:
    """The last one that has begun by then."""
    at = bisect_right(trace.forwards, op_index, key=lambda forward: forward.op_indices.start)
    return trace.forwards[at - 1]


def costs_of(graph: fx.Graph) -> list[Cost]:
    return [node.meta["cost"] for node in op_nodes(graph)]


def calls_in(graph: fx.Graph) -> list[Call]:
    """The distinct ones."""
    return list(dict.fromkeys(op.call for op in ops_of(graph) if op.call))


def storages_in(graph: fx.Graph) -> list[Storage]:
    return [storage for node in graph.nodes for storage in _made_by(node)]


def _made_by(node: fx.Node) -> tuple[Storage, ...]:
    return node.meta["op"].makes if "op" in node.meta else (node.meta["storage"],)


def results_of(node: fx.Node) -> tuple[Storage, ...]:
    op = node.meta.get("op")
    return op.makes + op.writes if op else (node.meta["storage"],)


def edges_into(node: fx.Node) -> Iterator[Edge]:
    return zip(node.args, node.meta["positions"], strict=True)  # type: ignore[arg-type]


def add_placeholder(graph: fx.Graph, storage: Storage) -> Edge:
    storage.node = graph.placeholder(f"{storage.kind}_{len(graph.nodes)}")
    storage.node.meta["storage"] = storage
    return storage.node, 0


def add_op(graph: fx.Graph, target: Any, op: Op, edges: Sequence[Edge]) -> None:
    sources = tuple([source for source, _ in edges])
    op.node = graph.create_node("call_function", target, sources, name=f"op_{op.op_index}")
    op.node.meta.update(op=op, positions=tuple([position for _, position in edges]))
    for storage in op.makes:
        storage.node = op.node


def readers_of(storage: Storage) -> list[Op]:
    """In the order in which they ran. An op that writes to it in place reads it too."""
    readers: list[Op] = []
    writer: fx.Node | None = storage.node
    while writer:
        edge = writer, results_of(writer).index(storage)
        readers += (own := [user.meta["op"] for user in writer.users if edge in edges_into(user)])
        writer = next((op.node for op in own if storage in op.writes), None)
    return readers


def is_written(storage: Storage, since: int = 0) -> bool:
    """In place, by an op from that op index on."""
    return any(op.op_index >= since and storage in op.writes for op in readers_of(storage))


class Rewiring(NamedTuple):
    """What an op reads and makes instead. It writes nothing."""

    reads: list[Storage]
    makes: list[Storage]


def rewired(
    graph: fx.Graph, changes: Mapping[int, Rewiring]
) -> tuple[fx.Graph, dict[Storage, Storage]]:
    """A graph that a pass may change, and its copy of each storage. `changes` go by op index."""
    copy, twins = fx.Graph(), {storage: replace(storage) for storage in storages_in(graph)}
    last_writes: dict[Storage, Edge] = {}
    for node in graph.nodes:
        if not (op := node.meta.get("op")):
            own = twins[node.meta["storage"]]
            last_writes[own] = add_placeholder(copy, own)
            continue
        change = changes.get(op.op_index)
        parts = (*change, ()) if change else (op.reads, op.makes, op.writes)
        reads, makes, writes = (tuple(twins[s] for s in dict.fromkeys(part)) for part in parts)
        op = replace(op, makes=makes, writes=writes)
        add_op(copy, node.target, op, [last_writes[s] for s in reads if s in last_writes])
        op.node.meta["cost"] = node.meta["cost"]
        last_writes |= {storage: (op.node, at) for at, storage in enumerate(makes + writes)}
    return copy, twins
