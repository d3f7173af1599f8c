"""What to put on the tape and what to drop once a block has returned, and doing so."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from ...ir.actions import Choice
from ...torch.saves import Route, SaveSite, saves_at
from ...torch.tensors import find_tensors, is_copied
from ..bits import PackedMask
from ..hooks import unpack
from ..recorder import Recorder
from ..spot_checks import sample
from ..tape import Tape
from ..values import Entry, Value, View, view_of

# A script names a value by its `slot`, and a tensor by its `place` among the call's outputs, then
# the saves that the script visits, then the tensors that the call was given.


class Source(NamedTuple):
    """A value that the block's entries start from."""

    slot: int
    place: int
    view: View
    reader: str
    is_tracked: bool
    is_copied: bool | None
    """None if that depends on where the tensor came from."""


class Made(NamedTuple):
    slot: int
    fields: tuple[str, str, int, int, View | None]
    is_read: bool
    is_final: bool


class Step(NamedTuple):
    """An entry. Its `order` counts from the start of the block."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    grad_enabled: bool
    weight: int
    order: int
    reads: list[int]
    results: list[Made]
    overwrites: list[tuple[int, Made | None]]
    has_several_results: bool


class Mask(NamedTuple):
    made: Made
    place: int
    scalings: tuple[tuple[Any, float], ...]


class Tracking(NamedTuple):
    slot: int
    place: int
    choice: Choice
    vouches: bool
    """Its sample stands for all the results of its op."""


class Script(NamedTuple):
    outputs: int
    route: Route
    sites: list[SaveSite]
    given: list[int]
    """Which of the call's arguments and the module's tensors it reads."""
    views: list[tuple[int, View]]
    slots: int
    sources: list[Source]
    masks: list[Mask]
    steps: list[Step]
    trackings: list[Tracking]
    dropped: list[int]
    """Positions in `sites`."""
    entries: int
    calls: dict[str, int]
    strays: bool
    draws: bool


def perform(script: Script, recorder: Recorder, output: Any, given: list[Tensor]) -> bool:
    """False if the call left another graph than the script expects. Then it does nothing."""
    tape, calls = recorder.tape, recorder.scopes.calls
    tensors = [output] if type(output) is Tensor else list(find_tensors(output))
    saves = (
        saves_at(tensors, script.route, script.sites) if len(tensors) == script.outputs else None
    )
    if saves is None:
        return False
    tensors += [save.data for save in saves]
    tensors += given
    for place, view in script.views:
        if not isinstance(tensors[place], Tensor) or view_of(tensors[place]) != view:
            return False
    for path, count in script.calls.items():
        calls[path] = calls.get(path, 0) + count
    recorder.strayed |= script.strays
    values = _write_tape(script, tape, tensors)
    for slot, place, choice, vouches in script.trackings:
        storage = tensors[place].untyped_storage()
        tape.track(storage, tensors[place], values[slot], choice)
        if vouches:
            values[slot].entry.sample = sample(storage)
    pack = recorder.hooks.pack
    for position in script.dropped:
        saves[position].register_hooks(pack, unpack)
    return True


def _write_tape(script: Script, tape: Tape, tensors: list[Tensor]) -> list[Any]:
    values: list[Any] = [None] * script.slots

    def make(made: Made, entry: Entry | None) -> weakref.ref[Value]:
        slot, fields, is_read, is_final = made
        value = values[slot] = Value(tape, *fields)
        value.entry, value.is_read, value.is_final = entry, is_read, is_final
        return weakref.ref(value)

    for slot, place, view, reader, is_tracked, copies in script.sources:
        tensor = tensors[place]
        if is_tracked:
            values[slot] = tape.read(tensor, tensor.untyped_storage(), view, reader)
        else:
            value = values[slot] = Value(tape, reader, "", 0, 0, view)
            copies = is_copied(tensor) if copies is None else copies
            tape.hold(value, tensor.untyped_storage(), None if copies else tensor.detach())
    for made, place, scalings in script.masks:
        make(made, None)
        mask = values[made.slot].parked = PackedMask(tensors[place])
        mask.scalings = scalings
    first, value_in = tape.length, values.__getitem__
    for op, args, kwargs, grad, weight, order, reads, results, writes, several in script.steps:
        entry = Entry(op, args, kwargs, grad, weight, first + order, list(map(value_in, reads)))
        entry.has_several_results = several
        for made in results:
            entry.results += (make(made, entry),)
        for position, new in writes:
            entry.overwrites += ((position, make(new, entry) if new else None),)
    tape.length += script.entries
    return values
