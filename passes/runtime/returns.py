"""Calls that have returned, and whose saves are still to be dropped from their autograd graphs."""

from ..ir.names import module_of
from ..torch_compat.modes import Unobserved, has_dispatch_mode, without_function_modes
from .from_graph import Returned, drop_saves
from .policy import Policy
from .tape import Tape


class Returns:
    def __init__(self, policy: Policy, tape: Tape) -> None:
        self._policy, self._tape = policy, tape
        self._waiting: list[Returned] = []
        self.awaited: str | None = None
        """The call that they wait for. Whatever else comes next must `drop` them first."""
        self._is_larger = False
        """Than the sample, so that the plan has left no room for waiting."""

    def add(self, call: Returned) -> None:
        self._waiting.append(call)
        self.awaited = None if self._is_larger else self._policy.next_calls.get(call.scope)
        if self.awaited is None:
            self.drop()

    def drop(self) -> None:
        policy, tape, calls = self._policy, self._tape, self._waiting
        self.forget()
        with Unobserved() if has_dispatch_mode() else without_function_modes():
            for call in calls:
                count, excess = drop_saves(call, policy.routes.setdefault(call.scope, {}), tape)
                if count != len(call.drops):  # It takes another path, which the tape follows.
                    policy.from_graph.pop(module_of(call.scope), None)
                if excess:
                    self._is_larger = True
                    if call is not calls[-1]:
                        tape.departures[f"{call.scope} makes more than on the sample"] = excess

    def forget(self) -> None:
        self._waiting, self.awaited = [], None
