"""One forward of a planned model: match its ops to the plan, and put them on a tape."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..ir.actions import RECOMPUTE, Choice
from ..ir.errors import PlannerError
from ..ir.names import NO_GRAD, is_passive, module_of
from ..torch.autograd import rejects_hooks
from ..torch.modes import DispatchMode
from ..torch.ops import OPS, OpInfo, kernel_of
from ..torch.scopes import Scopes
from ..torch.tensors import handles_dispatch
from .hooks import Hooks
from .interceptor import Interceptor
from .policy import Policy, ResultChoices
from .tape import Tape

_NOTHING: ResultChoices = {}
# An op that the trace did not see is recomputed, so that another branch holds as little as it can.
_UNSEEN: ResultChoices = {0: Choice(RECOMPUTE)}


# By id, because hashing an op runs Python. The op itself is kept so that its id stays its own.
_KERNELS: dict[int, tuple[Any, OpInfo, Any]] = {}


def _look_up(op: Any) -> tuple[Any, OpInfo, Any]:
    return _KERNELS.setdefault(id(op), (kernel_of(op), OPS[op], op))


class Recorder(DispatchMode):
    def __init__(self, policy: Policy, paths: Mapping[int, str], tape: Tape) -> None:
        super().__init__()
        self._policy, self._tape = policy, tape
        self._scopes = Scopes(paths, policy.layout.no_grad_apart)
        self._hooks = Hooks(tape)
        self._interceptor = Interceptor(
            policy.slicings, policy.deferred, self._scopes, self.paused, tape.fallbacks
        )
        self._on = self._is_paused = False
        self._strayed = False
        """The forward has left the traced path, so no module can be trusted to be idle."""
        self._here: Mapping[str, ResultChoices] | None = None

    @contextmanager
    def recording(self, root: nn.Module) -> Iterator[None]:
        try:
            with self._scopes.following(self._follow, root):
                self._follow()
                yield
            if self._tape.scheduler:
                self._tape.scheduler.drain()
        except RuntimeError as error:
            if rejects_hooks(error):
                raise PlannerError(
                    f"{self._scopes.innermost or 'The root'} uses torch.func on a path that the "
                    "sample did not take. Plan again with a sample that takes it."
                ) from error
            raise
        finally:
            self._switch(False)
            self._interceptor.set(False)
            self._hooks.set(False)
            self._tape.close()
            del self._interceptor  # It refers back to this object.
        self._hooks.open_regions(self._policy.regions)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._switch(False)
        self._interceptor.set(False)
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused
            self._follow()

    def _follow(self) -> None:
        if self._is_paused:
            return
        scope, policy = self._scopes.current, self._policy
        if scope == policy.layout.drain_at and self._tape.scheduler:
            self._tape.scheduler.drain_if_all_parked()
        is_quiet = module_of(scope) in policy.quiet and not self._strayed
        self._scopes.skipped = policy.quiet if is_quiet else ()
        idle = is_quiet or (scope in policy.idle and not self._strayed)
        self._here = None if idle else policy.choices.get(scope, {})
        if is_passive(scope):
            idle, self._here = not (self._strayed or scope in policy.writers), None
        if idle is self._on:
            self._switch(not idle)
        hooked = not idle or bool(self._tape.tracked)
        if policy.unhooked and module_of(scope) in policy.unhooked:
            hooked = False
        if hooked is not self._hooks.is_on:
            self._hooks.set(hooked)
        if policy.intercepted:
            self._interceptor.set(module_of(scope) in policy.intercepted)

    def _switch(self, on: bool) -> None:
        if on and not self._on:
            self.push_under_others()
        elif self._on and not on:
            self.pop_from_under_others()
        self._on = on

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(handles_dispatch, types)):
            return NotImplemented  # The subclass runs, and its ops on plain tensors come back here.
        op, info, _ = _KERNELS.get(id(op)) or _look_up(op)
        if info.is_view:
            return op(*args, **kwargs) if kwargs else op(*args)
        kwargs = kwargs or {}
        if info.is_decomposition and not args[0].requires_grad:
            raise PlannerError(
                f"{self._scopes.current or 'The root'} computes a matrix decomposition on a path "
                "that the sample did not take, and recording it could change its bits. Plan "
                "again with a sample that takes this path."
            )
        choices, key = _NOTHING, ""
        if info.allocates and self._here is not None:
            key = self._scopes.name_op(info.label)
            known = self._here.get(key)
            if known is not None:
                choices = known
            elif self._policy.recomputes and NO_GRAD not in key:
                self._strayed = True
                # Whatever fills an `empty` tensor here may be a kernel that the tape cannot see.
                choices = _NOTHING if info.only_allocates else _UNSEEN
        if choices or info.written:
            return self._tape.run(op, info, args, kwargs, choices, self._scopes.current, key)
        return op(*args, **kwargs)
