"""One forward of a planned model: match its ops to the plan, and put them on a tape."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import cpu_shortcuts
from ..introspect.ops import OPS, Launch, OpInfo
from ..introspect.saved_tensor_hooks import rejects_hooks
from ..introspect.scopes import Scopes
from ..ir.errors import PlannerError
from ..ir.names import NO_GRAD
from ..ir.transforms import Installed
from ..torch_compat.autograd import current_backward
from ..torch_compat.modes import DispatchMode, has_dispatch_mode
from ..torch_compat.ops import kernel_of
from ..torch_compat.tensors import handles_dispatch
from .composites import WATCHED_OPS, CompositeWatch, untraced
from .hooks import Hooks
from .interceptor import Interceptor
from .policy import Policy, ResultChoices
from .returns import Returns
from .tape import Tape

_NOTHING: ResultChoices = {}


# By id, because hashing an op runs Python. The op itself is kept so that its id stays its own.
_KERNELS: dict[int, tuple[Any, OpInfo, Any]] = {}
_VIEWS: dict[int, Any] = {}


def _look_up(op: Any) -> tuple[Any, OpInfo, Any]:
    found = kernel, info, _ = kernel_of(op), OPS[op], op
    if info.is_view and info.name not in WATCHED_OPS:
        _VIEWS[id(op)] = kernel
    return found if isinstance(op, Launch) else _KERNELS.setdefault(id(op), found)


class Recorder(DispatchMode):
    def __init__(
        self, policy: Policy, paths: Mapping[int, str], tape: Tape, installed: Sequence[Installed]
    ) -> None:
        super().__init__()
        self._policy, self.tape = policy, tape
        self.scopes = Scopes(paths, policy.layout.no_grad_apart)
        self.hooks, self.returns = Hooks(tape), Returns(policy, tape)
        self.before_rest: list[Callable[[], None]] = []
        """Called at the end of each forward, while the hooks still know its storages."""
        handlers = [handler for each in installed if (handler := each.call_handler(self))]
        self._interceptor = Interceptor(handlers, self.paused)
        self._on = self._is_paused = self._is_resting = self._drops_all = False
        tape.unplanned = policy.recompute[0], policy.layout.transient_bytes[1]
        self._composites, self._backward = CompositeWatch(), current_backward()
        self.strayed = False
        """The forward has left the traced path, so no module can be trusted to be idle."""
        self._here: Mapping[str, ResultChoices] | None = None
        self.held: list[Tensor] | None = None
        """While it has stepped aside: tensors that must last until that module returns."""

    @contextmanager
    def recording(self, root: nn.Module) -> Iterator[None]:
        self.module_hooks = self.scopes.following(self._follow, root)
        try:
            with self.module_hooks:
                self._follow()
                yield
        except RuntimeError as error:
            if rejects_hooks(error):
                raise PlannerError(
                    f"{self.scopes.innermost or 'The root'} uses torch.func on a path that the "
                    "sample did not take. Plan again with a sample that takes it."
                ) from error
            raise
        finally:
            self._stop()
            self._interceptor.set(False)  # A forward may have ended during one of its calls.
            del self._interceptor, self.module_hooks  # They refer back to this object.

    def rest(self) -> None:
        """A forward has ended."""
        if self.returns.awaited:
            self.returns.drop()
        for callback in self.before_rest:
            callback()
        for packer in () if self._is_resting else self.tape.packers.values():
            packer.finish()
        self._stop()

    def resume(self) -> None:
        """Another begins with the module that is being called."""
        self._is_resting, self._backward = False, current_backward()
        self.scopes.resume()

    def _stop(self) -> None:
        if not self._is_resting:
            self._is_resting = True
            self._set(False, False, False)
            self.returns.forget()
            self.scopes.rest()
            self.tape.close()

    def drop_all(self) -> None:
        """From now on, recompute whatever the plan would keep."""
        self.strayed = self._drops_all = True
        self._follow()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self.returns.awaited and not self._is_paused:
            self.returns.drop()
        was_paused, self._is_paused = self._is_paused, True
        self._set(False, self.hooks.is_on, False)
        try:
            yield
        finally:
            self._is_paused = was_paused
            self._follow()

    @property
    def is_on(self) -> bool:
        return self._on

    def name_deferred(self, info: OpInfo) -> tuple[str, ResultChoices]:
        """Count an op that a transform will run later. Returns its name, and the plan's choices."""
        if not (self._on and info.allocates) or self._here is None:
            return "", _NOTHING
        key = self.scopes.name_op(info.label)
        return key, self._here.get(key, _NOTHING)

    def can_step_aside(self, path: str) -> bool:
        """Whether it would follow a call of this module, with gradients, on the traced path."""
        is_here = threading.get_ident() == self.scopes.thread and torch.is_grad_enabled()
        if has_dispatch_mode() > self._on:  # Under a user's mode, a node need not be its op's.
            return False
        return is_here and not (self._is_paused or self.strayed or path in self.scopes.skipped)

    def step_aside(self, path: str) -> None:
        """For one call of a module, with no mode and no hook, until `step_back`."""
        self.scopes.count_call(path)
        self._is_paused, self.held = True, []
        self._set(False, False, False)
        self.module_hooks.lift()

    def hand_over(self) -> list[Tensor]:
        held, self.held = self.held, None
        return held or []

    def step_back(self) -> None:
        self.module_hooks.restore()
        self._is_paused, self.held = False, None
        self._follow()

    def _follow(self) -> None:
        if self._is_paused or self._is_resting:
            return
        scope, policy = self.scopes.current, self._policy
        duties = policy.duties[self.strayed].get(scope) or policy.duties_in(scope, self.strayed)
        records, self._here, may_hook, intercepts, is_watched, self.scopes.skipped = duties
        if self.returns.awaited and not records:
            self.returns.drop()
        if is_watched:
            for packer in self.tape.packers.values():
                packer.on_scope(scope)
        self._set(records, may_hook and (records or bool(self.tape.tracked)), intercepts)

    def _set(self, records: bool, hooks: bool, intercepts: bool) -> None:
        if records is not self._on:
            self._on = records
            if records:
                self.push_under_others()
            else:
                self.pop_from_under_others()
        if hooks is not self.hooks.is_on:
            self.hooks.set(hooks)
        if intercepts is not self._interceptor.is_on:
            self._interceptor.set(intercepts)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (types or kwargs) and (view := _VIEWS.get(id(op))):  # Most ops are of this kind.
            return view(*args)
        if types and any(map(handles_dispatch, types)):
            return NotImplemented  # The subclass runs, and its ops on plain tensors come back here.
        op, info, _ = _KERNELS.get(id(op)) or _look_up(op)
        if current_backward() != self._backward:
            raise untraced(self.scopes.current, "a derivative")
        if info.name in WATCHED_OPS:
            self._composites.see(info, args, self.scopes.current)
        if info.is_view:
            return op(*args, **kwargs) if kwargs else op(*args)
        if self.returns.awaited:  # The trace had no op here.
            self.returns.drop()
        if info.is_decomposition and not args[0].requires_grad:
            raise untraced(self.scopes.current, "a matrix decomposition")
        choices, key = _NOTHING, ""
        if info.allocates and self._here is not None:
            key = self.scopes.name_op(info.label)
            known = self._here.get(key)
            if known or (known is not None and not self._drops_all):
                choices = known
            elif unseen := self._policy.recompute if self._drops_all else self._policy.unseen:
                is_kept = NO_GRAD in key or (self.scopes.current, key) in self._policy.unreplayable
                self.strayed |= not is_kept
                # Whatever fills an `empty` tensor here may be a kernel that the tape cannot see.
                choices = _NOTHING if is_kept or info.only_allocates else unseen
        if choices or info.written:
            return self.tape.run(op, info, args, kwargs or {}, choices, self.scopes.current, key)
        if info.name == cpu_shortcuts.SAFE_SOFTMAX and not kwargs:
            return cpu_shortcuts.run(op, info.name, args)[0]
        return op(*args, **kwargs) if kwargs else op(*args)
