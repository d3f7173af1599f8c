"""Drop a module's cheap saves from the autograd graph that it has left.

A `grad_fn` names its op and holds its operands, which is all that a tape entry needs. So the module
can run unrecorded. Until then, it holds all that it saves.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ..introspect.grad_fns import (
    by_name,
    call_of,
    maker_of,
    mask_name,
    mask_of,
)
from ..introspect.ops import OPS, OpInfo
from ..introspect.routes import Hop, Walk, followed
from ..introspect.tensors import as_bytes
from ..torch_compat.autograd import SaveName, save_at, save_names
from ..torch_compat.ops import kernel_of
from ..torch_compat.tensors import address_of, base_of, has_storage, version_of
from .hooks import Dropped, drop, unpack
from .originals import Original
from .policy import Drop, Drops
from .tape import Tape
from .values import view_of

_MOST_ROUTES = 4


class Returned(NamedTuple):
    """A module's call."""

    scope: str
    drops: Drops
    sequence_numbers: range
    """Of the autograd nodes that it has made."""
    at_hand: list[Tensor]
    """Its outputs, and the results that were held for it since no node may save them."""


@dataclass
class _Route:
    """What a walk over a call's graph has found. Nodes go by their place in `hops`."""

    hops: list[Hop]
    saves: list[tuple[int, SaveName]]
    """Those of dropped tensors."""
    drops: list[tuple[int, int, Drop, Any, OpInfo]]
    """Each node, where its result is among the outputs and then those saves, and its op."""
    masks: list[tuple[int, Drop]]
    """Each node that has saved one."""
    freed: set[int]
    """The places, among the saves and then the masks, of those that nothing else held last time."""
    tracked: int | None = None
    """How many dropped tensors were alive afterwards."""


_Unwatched = tuple[Dropped, weakref.ref[Tensor], weakref.ref[Tensor]]
"""A dropped tensor that is expected to be freed, with weak references to it and its base."""


def drop_saves(call: Returned, routes: dict[Any, _Route], tape: Tape) -> tuple[int, int]:
    """How many of its drops its graph has, and by how many bytes those exceed the sample's.

    It empties `at_hand`, which may free some.
    """
    outputs, first = call.at_hand, call.sequence_numbers.start
    kind = len(call.sequence_numbers), len(outputs), len(tape.tracked)
    route = routes.pop(kind, None)
    if route is None or (nodes := followed(route.hops, outputs, first)) is None:
        route = _route(call.drops, outputs, first, tape)
        nodes = followed(route.hops, outputs, first) or []
    excesses, watched, unwatched = _follow(route, nodes, outputs, first, tape)
    outputs.clear()
    for place, saved in watched.items():
        if saved.node() is None:
            route.freed.add(place)
    for place, (saved, own, base) in unwatched.items():
        if (storage := saved.node()) is not None:
            route.freed.remove(place)
            _watch_after_all(saved, storage, own(), base())
    # If more of them live on than before, something off the route has saved one.
    if route.tracked in (None, len(tape.tracked)) and len(routes) < _MOST_ROUTES:
        route.tracked, routes[kind] = len(tape.tracked), route
    return len(excesses), sum(excesses)


def _route(drops: Drops, outputs: list[Tensor], first: int, tape: Tape) -> _Route:
    walk = Walk(outputs, first)
    named = ((node, name) for node in walk.nodes for name in save_names(node))
    saves = {own: t for own in named if (t := unwritten(_tensor_in(save_at(*own)))) is not None}
    given = (t for t in outputs if t.requires_grad and unwritten(t) is not None)
    results = {maker_of(tensor): tensor for tensor in (*saves.values(), *given)}
    candidates = by_name(walk.nodes)
    calls = {
        node: (results[node], drops[name], kernel_of(call[0]), OPS[call[0]])
        for name, node in candidates.items()
        if name in drops and node in results and (call := call_of(node, _tensor_in, first))
    }
    addresses = {*tape.tracked, *(_address(result) for result, *_ in calls.values())}
    own = {key: tensor for key, tensor in saves.items() if _address(tensor) in addresses}
    places = {id(tensor): at for at, tensor in enumerate((*outputs, *own.values()))}
    masks = [
        (walk.place_of(node), drops[own_name])
        for name, node in candidates.items()
        if (own_name := mask_name(name)) in drops
    ]
    return _Route(
        walk.hops,
        [(walk.place_of(node), name) for node, name in own],
        [(walk.place_of(node), places[id(call[0])], *call[1:]) for node, call in calls.items()],
        masks,
        set(range(len(own), len(own) + len(masks))),
    )


def _follow(
    route: _Route, nodes: list[Any], outputs: list[Tensor], first: int, tape: Tape
) -> tuple[list[int], dict[int, Dropped], dict[int, _Unwatched]]:
    """Returns the excess of each result and mask that it drops, and what `_put_handles` does."""
    excesses = []
    saves = [save_at(nodes[place], name) for place, name in route.saves]
    tensors = [unwritten(_tensor_in(save)) for save in saves]
    results = [*map(unwritten, outputs), *tensors]
    for place, (name, choice, nbytes) in route.masks:
        saves.append(mask_of(nodes[place]))
        mask = _tensor_in(saves[-1])
        if tracked := mask is not None and tape.adopt_packed(mask, name, choice):
            excesses.append(max(0, tracked.nbytes - nbytes))
        tensors.append(mask if tracked else None)
    for place, at, (name, choice, nbytes), kernel, info in route.drops:
        node, result = nodes[place], results[at]
        if result is None:
            continue
        is_as_made = result.grad_fn is node  # Otherwise it is a view.
        if (is_as_made or maker_of(result) is node) and (call := call_of(node, _tensor_in, first)):
            view = view_of(result) if is_as_made else None
            if tracked := tape.adopt(kernel, call[1], call[2], result, name, choice, info, view):
                excesses.append(max(0, tracked.nbytes - nbytes))
    return excesses, *_put_handles(route, saves, tensors, tape)


def _put_handles(
    route: _Route, saves: list[Any], tensors: list[Tensor | None], tape: Tape
) -> tuple[dict[int, Dropped], dict[int, _Unwatched]]:
    """Returns them by their saves' places.

    Watching a tensor is slow, and needless if the end of `_follow` frees it.
    """
    watched, unwatched = {}, {}
    for place, tensor in enumerate(tensors):
        if tensor is None or (type(tensor) is not Tensor and tensor.is_leaf):
            continue
        if saved := drop(tape, tensor, storage := tensor.untyped_storage()):
            saves[place].register_hooks(saved.in_place_of, unpack)
            if place in route.freed:
                unwatched[place] = saved, weakref.ref(tensor), weakref.ref(base_of(tensor))
                is_a_mask = place >= len(route.saves)  # It is packed, and never computed again.
                if saved.node.last is None and not is_a_mask:
                    saved.node.last = tape.checksum(storage)
            else:
                watched[place] = saved
                saved.watch(tensor, storage, is_an_input=True)
    return watched, unwatched


def _watch_after_all(
    saved: Dropped, storage: UntypedStorage, own: Tensor | None, base: Tensor | None
) -> None:
    """If only a detached alias is left, a write to that shows in the checksum alone."""
    if (tensor := base if own is None else own) is None:
        # A write that the tape followed would be replayed, and so would pass the checksum.
        saved.node.value.tape.tracked.pop(address_of(storage), None)
        saved.node.original = Original.of(as_bytes(storage), storage, is_an_input=False)
    else:
        saved.watch(tensor, storage, is_an_input=tensor is own)


def _tensor_in(save: Any) -> Tensor | None:
    """And not what a hook of the user's made of one."""
    return save.data if save is not None and save.unpack_hook is None else None


def unwritten(tensor: Tensor | None) -> Tensor | None:
    """Hooks end autograd's check of the version, and an overwritten result has no recipe."""
    if tensor is None or not has_storage(tensor) or tensor.is_inference() or version_of(tensor):
        return None
    return tensor


def _address(tensor: Tensor) -> int:
    return address_of(tensor.untyped_storage())
