"""Repeat a random op, and notice if another thread's draw got in its way."""

from typing import Any

import torch
from torch import Tensor

from ..introspect.checksums import checksum
from ..introspect.ops import OpInfo
from ..introspect.tensors import tensors_in
from ..ir.errors import PlannerError
from ..sandbox.rng import generator_at, generator_of, has_other_threads, rng_state_set, run_with
from ..torch_compat.modes import Unobserved


class RandomOp:
    """Each has its own state, so keeping one random op does not shift the next."""

    __slots__ = ("_checksum", "_end", "_generator", "_info", "start")

    def __init__(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Make it just before the op runs."""
        self._info, self._generator = info, generator_of(info, args, kwargs)
        self.start = self._generator.get_state()

    def ran(self, result: Any) -> bool:
        """Whether it has to be repeated from the same state."""
        self._end = self._checksum = None
        if not self._info.is_random:  # Nothing says whether such a custom op draws.
            with Unobserved():
                if torch.equal(self.start, self._generator.get_state()):
                    return False
        if has_other_threads():
            self._end = digest(self._generator)
            if self._generator.device.type == "cpu":  # On a GPU, reading it would stall the queue.
                self._checksum = _checksum(result)
        return True

    def repeat(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._info.seeded:
            private = generator_at(self.start, self._generator.device)
            result = run_with(private, self._info, args, kwargs)
            end = self._end and digest(private)
        else:
            with rng_state_set(self._generator, self.start):
                result, end = op(*args, **kwargs), self._end and digest(self._generator)
        # A draw just after the op moved the generator too, but did no harm.
        is_excused = self._info.seeded and self._checksum is not None
        if end != self._end and not (is_excused and _checksum(result) == self._checksum):
            raise PlannerError(
                f"Another thread drew from torch's generator just as {self._info.name} did, so "
                "that cannot be repeated. Discard this step's gradients. Give the thread a "
                "torch.Generator of its own, or load data in worker processes."
            )
        return result


def digest(generator: torch.Generator) -> int:
    return 1 + int(checksum(generator.get_state().untyped_storage()))


def _checksum(result: Any) -> int:
    first: Tensor = tensors_in([result])[0]
    return int(checksum(first.untyped_storage()))
