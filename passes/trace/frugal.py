"""Trace a step that reads values, with no more memory than any plan for it takes.

The forward is real. But backward gets fakes for what was saved, so it makes no gradients. And what
a cross-entropy makes of the logits is fake too, and is computed in slices if something reads it.
"""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from cost_models.call import TensorSpec

from ..introspect.ops import OpInfo
from ..introspect.tensors import all_storages, is_plain, map_items, tensors_in
from ..torch_compat.tensors import FakeTensor
from .executors import FakeExecutor, RealExecutor

_LEAST_BYTES, _SLICES = 64 << 10, 32
_NONE, _MEAN, _SUM = range(3)

Elements = Callable[[int, int], Tensor]
"""Gives those of a storage from one position to just before another."""


class _Recipe(NamedTuple):
    elements: Elements
    source: weakref.ref[UntypedStorage]
    """The real storage that it starts from. Holding that would change its life in the trace."""


class FrugalExecutor(FakeExecutor):
    has_real_weights = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._recipes = weakref.WeakKeyDictionary[UntypedStorage, _Recipe]()
        self._classes = 0
        """The longest side of any weight. Logits have that many, where they matter."""

    def stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, torch.nn.Parameter):
            self._classes = max([self._classes, *tensor.shape])
        return RealExecutor.stand_in(self, tensor)

    def has_values(self, tensor: Tensor) -> bool:
        is_stale = any(storage in self._stale for storage in all_storages([tensor]))
        return not (isinstance(tensor, FakeTensor) or is_stale)

    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        if info.is_view:
            return op(*args, **kwargs)
        for written in all_storages(info.written_tensors(args, kwargs)):
            for storage, (_, source) in list(self._recipes.items()):
                if written is storage or written is source():
                    del self._recipes[storage]
        if not all(self.has_values(tensor) or self._recipe_of(tensor) for tensor in tensors):
            return super().run(op, info, args, kwargs)
        if recipe := self._deferred(op, info.name, args, kwargs):
            result = self._run_fake(op, args, kwargs)
            self._recipes[result.untyped_storage()] = recipe
            return result
        if info.name in ("nll_loss_forward", "nll_loss2d_forward") and self._recipe_of(args[0]):
            return self._loss_in_slices(op, *args)
        real = map_items(Tensor, self._real, (*args, *kwargs.values()))
        kwargs = dict(zip(kwargs, real[len(args) :], strict=True))
        return RealExecutor.run(self, op, info, real[: len(args)], kwargs)

    def _recipe_of(self, tensor: Tensor) -> _Recipe | None:
        recipe = isinstance(tensor, FakeTensor) and self._recipes.get(tensor.untyped_storage())
        return recipe if recipe and recipe.source() is not None else None

    def _real(self, tensor: Tensor) -> Tensor:
        if not (recipe := self._recipe_of(tensor)):
            return tensor
        spec, start = TensorSpec.of(tensor), int(tensor.storage_offset())
        return recipe.elements(start, start + spec.span).as_strided(spec.shape, spec.stride)

    def _deferred(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> _Recipe | None:
        if name not in ("_log_softmax", "_to_copy"):
            return None
        source = args[0]
        if not (is_plain(source) and source.is_contiguous() and source.nbytes >= _LEAST_BYTES):
            return None
        storage = weakref.ref(source.untyped_storage())
        own = partial(_stored, storage, source.dtype)
        elements, origin = self._recipe_of(source) or (own, storage)
        shifted = partial(_shifted, elements, int(source.storage_offset()))
        if name == "_log_softmax":
            block = tuple(source.shape[args[1] :])
            return _Recipe(partial(_log_softmax, shifted, block, args[2]), origin)
        is_upcast = kwargs == {"dtype": torch.float32} and source.itemsize < 4
        if is_upcast and source.shape[-1] == self._classes:
            return _Recipe(lambda start, stop: shifted(start, stop).float(), origin)
        return None

    def _loss_in_slices(
        self, op: Any, scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int
    ) -> tuple[Tensor, Tensor]:
        if scores.dim() < 2:
            return op(self._real(scores), target, weight, reduction, ignored)
        rows, each = math.ceil(len(scores) / _SLICES), _NONE if reduction == _NONE else _SUM
        pairs = zip(scores.split(rows), target.split(rows), strict=True)
        parts = [op(self._real(own), labels, weight, each, ignored) for own, labels in pairs]
        total_weight = torch.stack([part[1] for part in parts]).sum()
        if reduction == _NONE:
            return torch.cat([part[0] for part in parts]), total_weight
        loss = torch.stack([part[0] for part in parts]).sum()
        return loss / total_weight if reduction == _MEAN else loss, total_weight


def _stored(source: Callable[[], Any], dtype: torch.dtype, start: int, stop: int) -> Tensor:
    storage = source()
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, start, (stop - start,), (1,))


def _shifted(elements: Elements, offset: int, start: int, stop: int) -> Tensor:
    return elements(offset + start, offset + stop)


def _log_softmax(
    elements: Elements, block: tuple[int, ...], widens: bool, start: int, stop: int
) -> Tensor:
    """It is over the first dimension of each block."""
    size = math.prod(block)
    first, end = start // size * size, -(-stop // size) * size
    scores = elements(first, end).view(-1, *block)
    whole = scores.log_softmax(1, dtype=torch.float32 if widens else None)
    return whole.view(-1)[start - first : stop - first]
