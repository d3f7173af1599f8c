"""Run a module as plain PyTorch, and drop its cheap saves from the autograd graph that it leaves.

A `grad_fn` names its op and holds its operands, which is all that a tape entry needs. So no mode
and no hook runs meanwhile. Until it returns, the module holds all that it saves.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, nn

from ..introspect.grad_fns import (
    by_name,
    call_of,
    maker_of,
    mask_name,
    mask_of,
    note,
    takes_a_note,
)
from ..introspect.ops import OPS, OpInfo
from ..introspect.routes import Hop, Walk, followed
from ..introspect.tensors import as_bytes, find_tensors
from ..ir.actions import Choice
from ..patches import Slot
from ..torch_compat.autograd import SaveName, next_sequence_number, save_at, save_names
from ..torch_compat.modes import Unobserved, has_dispatch_mode, without_function_modes
from ..torch_compat.modules import call_slot, forward_slot
from ..torch_compat.ops import kernel_of
from ..torch_compat.tensors import address_of, base_of, has_storage, version_of
from .hooks import Dropped, drop, unpack
from .originals import Original
from .policy import Drops, Policy
from .recorder import Recorder
from .tape import Tape
from .values import view_of

_MOST_ROUTES = 4


@dataclass
class _Route:
    """What a walk over a call's graph has found. Nodes go by their place in `hops`."""

    hops: list[Hop]
    saves: list[tuple[int, SaveName]]
    """Those of dropped tensors."""
    drops: list[tuple[int, int, str, Choice, Any, OpInfo]]
    """Each node, where its result is among the outputs and then those saves, and its op."""
    masks: list[tuple[int, str, Choice]]
    """Each node that has saved one."""
    freed: set[int]
    """The places, among the saves and then the masks, of those that nothing else held last time."""
    tracked: int | None = None
    """How many dropped tensors were alive afterwards."""


class _Unwatched(NamedTuple):
    """A dropped tensor that is expected to be freed, with weak references to it and its base."""

    saved: Dropped
    own: weakref.ref[Tensor]
    base: weakref.ref[Tensor]


def around_modules(
    modules: Mapping[str, nn.Module], policy: Policy, recorder: Recorder
) -> Iterator[tuple[Slot, Callable[..., Any]]]:
    for path, module in modules.items():
        slot = call_slot(module)
        yield slot, partial(_call, slot.function, path, policy, recorder)


def around_layers(
    modules: Iterable[nn.Module], recorder: Recorder
) -> Iterator[tuple[Slot, Callable[..., Any]]]:
    for slot in map(forward_slot, filter(takes_a_note, modules)):
        yield slot, partial(_noting, slot.function, recorder)


def _noting(forward: Any, recorder: Recorder, /, input: Tensor) -> Tensor:
    output: Tensor = forward(input)
    if isinstance(layer := forward.__self__, nn.LayerNorm):
        note(forward, output, partial(float, layer.eps))
    elif recorder.held is not None and threading.get_ident() == recorder.scopes.thread:
        # Nothing may save a ReLU's input, and its own save of the result does not lead to it.
        recorder.held += input, output
        note(forward, output, partial(_still_unwritten, weakref.ref(input)))
    return output


def _still_unwritten(reference: weakref.ref[Tensor]) -> Tensor | None:
    return _unwritten(reference())


def _call(
    function: Callable[..., Any],
    path: str,
    policy: Policy,
    recorder: Recorder,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not recorder.can_step_aside(path):
        return function(*args, **kwargs)
    scope = recorder.scopes.next_call(path)
    if (drops := policy.from_graph.get(path, {}).get(scope)) is None:
        return function(*args, **kwargs)
    first = next_sequence_number()
    held = recorder.step_aside(path)
    try:
        output = function(*args, **kwargs)
        if drops or recorder.tape.tracked:
            routes = policy.routes.setdefault(scope, {})
            with Unobserved() if has_dispatch_mode() else without_function_modes():
                held[:0] = find_tensors(output)
                if not _drop(drops, routes, held, first, recorder.tape):
                    del policy.from_graph[path]  # It takes another path, which the tape follows.
    finally:
        recorder.step_back()
    return output


def _drop(
    drops: Drops, routes: dict[Any, _Route], outputs: list[Tensor], first: int, tape: Tape
) -> bool:
    """False if the graph lacks one of them. It empties `outputs`, which may free some."""
    kind = next_sequence_number() - first, len(outputs), len(tape.tracked)
    route = routes.pop(kind, None)
    if route is None or (nodes := followed(route.hops, outputs, first)) is None:
        route = _route(drops, outputs, first, tape)
        nodes = followed(route.hops, outputs, first) or []
    count, watched, unwatched = _follow(route, nodes, outputs, first, tape)
    outputs.clear()
    route.freed.update(place for place, saved in watched.items() if saved.node() is None)
    for place, each in unwatched.items():
        if (storage := each.saved.node()) is not None:
            route.freed.remove(place)
            _watch_after_all(each, storage)
    # If more of them live on than before, something off the route has saved one.
    if route.tracked in (None, len(tape.tracked)) and len(routes) < _MOST_ROUTES:
        route.tracked, routes[kind] = len(tape.tracked), route
    return count == len(drops)


def _route(drops: Drops, outputs: list[Tensor], first: int, tape: Tape) -> _Route:
    walk = Walk(outputs, first)
    named = ((node, name) for node in walk.nodes for name in save_names(node))
    saves = {own: t for own in named if (t := _unwritten(_tensor_in(save_at(*own)))) is not None}
    given = (t for t in outputs if t.requires_grad and _unwritten(t) is not None)
    results = {maker_of(tensor): tensor for tensor in (*saves.values(), *given)}
    candidates = by_name(walk.nodes)
    calls = {
        node: (results[node], *drops[name], kernel_of(call[0]), OPS[call[0]])
        for name, node in candidates.items()
        if name in drops and node in results and (call := call_of(node, _tensor_in, first))
    }
    addresses = {*tape.tracked, *(_address(result) for result, *_ in calls.values())}
    own = {key: tensor for key, tensor in saves.items() if _address(tensor) in addresses}
    places = {id(tensor): at for at, tensor in enumerate((*outputs, *own.values()))}
    masks = [
        (walk.place_of(node), *drops[own_name])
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
) -> tuple[int, dict[int, Dropped], dict[int, _Unwatched]]:
    """Returns how many results and masks it has dropped, and what `_put_handles` returns."""
    count = 0
    saves = [save_at(nodes[place], name) for place, name in route.saves]
    tensors = [_unwritten(_tensor_in(save)) for save in saves]
    results = [*map(_unwritten, outputs), *tensors]
    for place, name, choice in route.masks:
        saves.append(mask_of(nodes[place]))
        mask = _tensor_in(saves[-1])
        tensors.append(mask if mask is not None and tape.adopt_packed(mask, name, choice) else None)
        count += tensors[-1] is not None
    for place, at, name, choice, kernel, info in route.drops:
        node, result = nodes[place], results[at]
        if result is None:
            continue
        is_as_made = result.grad_fn is node  # Otherwise it is a view.
        if (is_as_made or maker_of(result) is node) and (call := call_of(node, _tensor_in, first)):
            view = view_of(result) if is_as_made else None
            count += tape.adopt(kernel, call[1], call[2], result, name, choice, info, view)
    return count, *_put_handles(route, saves, tensors, tape)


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
                own, base = weakref.ref(tensor), weakref.ref(base_of(tensor))
                unwatched[place] = _Unwatched(saved, own, base)
                is_a_mask = place >= len(route.saves)  # It is packed, and never computed again.
                if saved.node.last is None and not is_a_mask:
                    saved.node.last = tape.checksum(storage)
            else:
                watched[place] = saved
                saved.watch(tensor, storage, is_an_input=True)
    return watched, unwatched


def _watch_after_all(unwatched: _Unwatched, storage: UntypedStorage) -> None:
    """If only a detached alias is left, a write to that shows in the checksum alone."""
    saved, own, base = unwatched
    tensor = next((t for t in (own(), base()) if t is not None), None)
    if tensor is None:
        # A write that the tape followed would be replayed, and so would pass the checksum.
        saved.node.value.tape.tracked.pop(address_of(storage), None)
        saved.node.original = Original.of(as_bytes(storage), storage, is_an_input=False)
    else:
        saved.watch(tensor, storage, is_an_input=tensor is own())


def _tensor_in(save: Any) -> Tensor | None:
    """And not what a hook of the user's made of one."""
    return save.data if save is not None and save.unpack_hook is None else None


def _unwritten(tensor: Tensor | None) -> Tensor | None:
    """Hooks end autograd's check of the version, and an overwritten result has no recipe."""
    if tensor is None or not has_storage(tensor) or tensor.is_inference() or version_of(tensor):
        return None
    return tensor


def _address(tensor: Tensor) -> int:
    return address_of(tensor.untyped_storage())
