"""Make an optimizer's one step go over its parameters a piece at a time, where that is exact.

Its own loop over `param_groups` is handed more and smaller groups. So hooks, schedulers and
closures see one step, and everybody else sees the groups as they are.
"""

import inspect
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cost_models.call import TensorSpec

from .devices import device_of
from .draws import run_aside
from .modes import DispatchMode, Unobserved
from .ops import OPS
from .optimizers import foreach_by_default, fresh_twin
from .sandbox import state_restored
from .tensors import (
    FakeTensor,
    address_of,
    fake_of_meta,
    is_plain,
    new_fake_mode,
    tensors_in,
)

Group = dict[str, Any]
Piece = list[Tensor]
Visit = Callable[[Piece, Piece], None]
"""Called before each piece, with it and the next. After the last, both are empty."""

# Fewer would hold more at once, and more would only add launches.
_PIECES = 48
_TRIED_SHAPES = 12


def cut(groups: Sequence[Sequence[Tensor]], count: int = _PIECES) -> list[list[Piece]]:
    """The pieces of each group. None is larger than the largest parameter, or a share of all."""
    sizes = [p.numel() * p.element_size() * p.requires_grad for group in groups for p in group]
    most, remaining = max(*sizes, sum(sizes) // count, 0), iter(sizes)
    found: list[list[Piece]] = []
    for group in groups:
        pieces: list[Piece] = [[]]
        filled = 0
        for parameter, size in zip(group, remaining, strict=False):
            if filled + size > most:
                pieces.append([])
                filled = 0
            pieces[-1].append(parameter)
            filled += size
        found.append(pieces)
    return found


class InPieces(list[Group]):
    """Stands for `param_groups` during a step."""

    def __init__(self, optimizer: Optimizer, visit: Visit | None = None, cut: Any = cut) -> None:
        self.whole: list[Group] = getattr(optimizer.param_groups, "whole", optimizer.param_groups)
        super().__init__(optimizer.param_groups[:])
        self._optimizer, self._visit, self._cut = weakref.ref(optimizer), visit, cut

    def __iter__(self) -> Iterator[Group]:
        caller = sys._getframe(1)
        is_own = (
            caller.f_code.co_name == "step" and caller.f_locals.get("self") is self._optimizer()
        )
        return self._pieces() if is_own else super().__iter__()

    def _pieces(self) -> Iterator[Group]:
        cuts = self._cut([group["params"] for group in self])
        following: Iterator[Piece] = iter([*itertools.chain(*cuts), []][1:])
        for group, pieces in zip(self, cuts, strict=True):
            for piece in pieces:
                if self._visit:
                    self._visit(piece, next(following))
                yield (part := group | {"params": piece})
            group.update(part, params=group["params"])  # Some count their steps there.
        if self._visit:
            self._visit([], [])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self[:],)


def updates_are_independent(optimizer: Optimizer) -> bool:
    """Whether a copy on fake tensors computes each result by the same ops, whole and in pieces."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    # One such tensor takes its whole list off the foreach kernels, which round differently.
    if not all(is_plain(p) and TensorSpec.of(p).is_dense for p in parameters):
        return False
    extras = {k: v for k, v in vars(optimizer).items() if k not in ("state", "param_groups")}
    if any(isinstance(extra, Optimizer) for extra in extras.values()):
        return False
    try:
        return _outcome(optimizer, extras, False) == _outcome(optimizer, extras, True)
    except Exception:  # What cannot be followed is not known to be independent.
        return False


def _outcome(optimizer: Optimizer, extras: dict[str, Any], in_pieces: bool) -> object:
    tried = [p for group in optimizer.param_groups for p in _sample(group["params"])]
    mode, flow, device = new_fake_mode(), _Dataflow(), device_of(tried)

    def fake(like: Tensor) -> Tensor:
        meta = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        return flow.source(fake_of_meta(mode, meta, device.place))

    fakes = {id(p): nn.Parameter(fake(p)) for p in tried}
    for parameter in fakes.values():
        parameter.grad = fake(parameter)
    twin = fresh_twin(optimizer, lambda parameter: fakes.get(id(parameter)))
    if in_pieces:
        twin.param_groups = InPieces(
            twin, cut=lambda groups: [[[p] for p in g] or [[]] for g in groups]
        )
    step: Any = type(twin).step
    step = step.__wrapped__ if hasattr(step, "hooked") else step  # Hooks see no trial.
    with state_restored(extras, device), foreach_by_default(not device.kind.is_host), flow:
        step(twin)
        step(twin)
        own = [value for value in vars(twin).values() if isinstance(value, (int, float, Tensor))]
        each = [(p, p.grad, twin.state.get(p)) for p in fakes.values()]
        return flow.describe([each, own, twin.param_groups[:]]), flow.values_read


def _sample(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Two of each shape."""
    alike: dict[Hashable, list[Tensor]] = {}
    for parameter in (p for p in parameters if p.requires_grad):
        alike.setdefault((parameter.shape, parameter.dtype), []).append(parameter)
    return [p for same in [*alike.values()][:_TRIED_SHAPES] for p in same[:2]]


class _Dataflow(DispatchMode):
    """Gives each storage a hash of the ops and arguments that made its content."""

    def __init__(self) -> None:
        super().__init__()
        self.values_read: Counter[Hashable] = Counter()
        self._contents: dict[int, tuple[int, Tensor]] = {}
        self._draws = 0

    def source(self, tensor: Tensor) -> Tensor:
        self._note(tensor, len(self._contents))
        return tensor

    def _note(self, tensor: Tensor, content: Hashable) -> None:
        self._contents[address_of(tensor.untyped_storage())] = hash(content), tensor

    def describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            known = self._contents.get(address_of(value.untyped_storage()))
            return known[0] if known else id(value), value.storage_offset(), TensorSpec.of(value)
        if isinstance(value, (dict, list, tuple)):
            return tuple(map(self.describe, value.items() if isinstance(value, dict) else value))
        return repr(value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OPS[op], kwargs or {}
        if info.name == "lift_fresh":
            with Unobserved():
                self._note(args[0], repr(args[0].tolist()))
        if info.is_view:
            return op(*args, **kwargs)
        if info.name == "_local_scalar_dense" and isinstance(args[0], FakeTensor):
            return self._made_up(args[0])
        written = info.written_tensors(args, kwargs)
        if any(address_of(t.untyped_storage()) not in self._contents for t in written):
            raise LookupError("it writes to a tensor that all parameters share")
        self._draws += info.is_random
        given = [*args, *kwargs.values()]
        call = info.name, self._draws * info.is_random, tuple(kwargs)
        # These work on lists, element by element.
        rows = len(args[0]) if info.name.startswith(("_foreach_", "_fused_")) else 1
        is_listed = info.name.startswith(("_foreach_", "_fused_"))

        def row(values: Iterable[Any], at: int) -> list[Any]:
            return [
                v[at] if is_listed and isinstance(v, (list, tuple)) and v else v for v in values
            ]

        contents = [(call, self.describe(row(given, at))) for at in range(rows)]
        result = run_aside(op, info, args, kwargs)
        changed = [args[i] if i < len(args) else kwargs.get(key) for i, key in info.written]
        for at, content in enumerate(contents):
            for position, tensor in enumerate(tensors_in(row([*changed, result], at))):
                self._note(tensor, (content, position))
        return result

    def _made_up(self, tensor: Tensor) -> float:
        """Python could add such values up and branch on the sum, unseen. torch's own do not."""
        frames = (info.frame.f_globals.get("__name__", "") for info in inspect.stack(0))
        readers = (name for name in frames if not name.startswith(("passes.", "torch._")))
        if not next(readers).startswith("torch.optim."):
            raise LookupError("it reads a value")
        self.values_read[self.describe(tensor)] += 1
        return 1 + hash(self.describe(tensor)) % 1024 / 1024
