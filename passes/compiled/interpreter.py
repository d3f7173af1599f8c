"""Run one of Inductor's programs, with each launch shown to the tracer or the recorder."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from cost_models.call import TensorSpec

from ..torch_compat.modes import dispatch_to_our_mode, without_function_modes
from .kernels import FUSED, Blank, Kernel
from .saves import Saved, is_shared, saved_behind
from .statements import Allocation, Check, Launch, Program, Reuse, Statement

# With a contiguous `out`, these run the kernel of their form that returns its result.
_FUNCTIONAL = {"mm", "addmm", "bmm", "baddbmm"}
_UNKNOWN = "a kernel that Inductor did not write may have effects of its own"
_VARIES = "its kernel may give other bits when it is run again"


def private_copy(tensor: Tensor) -> Tensor:
    """With the same strides."""
    whole = tensor.as_strided((TensorSpec.of(tensor).span,), (1,)).clone()
    return whole.as_strided(tensor.shape, tensor.stride())


class Run:
    def __init__(
        self,
        program: Program,
        namespace: dict[str, Any],
        save: Callable[[Tensor], Tensor],
        is_traced: bool,
    ) -> None:
        self._program, self._globals, self._save = program, namespace, save
        self._is_traced, index = is_traced, program.device_index
        self._on_its_device = nullcontext() if index is None else torch.cuda.device(index)
        self._names: dict[str, Any] = {}
        self._freed: dict[str, Blank] = {}
        self._lent: set[str] = set()
        """What has been unpacked, and may be needed elsewhere as it is."""

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """It empties `inputs`, as Inductor's own code does, so that they can be freed early."""
        program, names, tokens = self._program, self._names, {}
        with without_function_modes(), self._on_its_device:
            names.update(zip(program.inputs, [saved_behind(x) or x for x in inputs], strict=True))
            inputs.clear()
            for statement in program.statements:
                self._run(statement)
                for position, code in statement.saves:
                    self._make_real(code.co_names)
                    tokens[position] = self._save(eval(code, self._globals, names))
                for name in statement.frees:
                    if isinstance(names.get(name), (Tensor, Blank)):
                        self._freed[name] = Blank.like(names[name])
                    names.pop(name, None)
            for _, reads in filter(None, program.results):
                self._make_real(reads)
            return [
                eval(result[0], self._globals, names) if result else tokens[position]
                for position, result in enumerate(program.results)
            ]

    def _run(self, statement: Statement) -> None:
        names = self._names
        if isinstance(statement, Launch):
            self._launch(statement)
        elif isinstance(statement, Allocation):
            layout = eval(statement.code, self._globals, names)
            index = self._program.device_index if statement.device == "cuda" else None
            device = torch.device(statement.device if index is None else f"cuda:{index}")
            names[statement.binds[0]] = Blank(*layout, device)  # type: ignore[call-arg]
        elif isinstance(statement, Reuse):
            names[statement.binds[0]] = self._reused(statement)
        elif not isinstance(statement, Check):
            self._make_real(statement.reads)
            exec(statement.code, self._globals, names)
        elif all(map(self._is_at_hand, statement.code.co_names)):
            exec(statement.code, self._globals, names)

    def _is_at_hand(self, name: str) -> bool:
        return name in self._globals or isinstance(self._names.get(name), (Tensor, int))

    def _make_real(self, reads: Any) -> None:
        for name in reads:
            value = self._names.get(name)
            if type(value) is Blank:
                self._names[name] = value.allocated()
            elif type(value) is Saved:
                self._names[name] = value.unpacked()
                self._lent.add(name)

    def _reused(self, reuse: Reuse) -> Tensor | Blank:
        layout, name = eval(reuse.code, self._globals, self._names), reuse.old
        if type(self._names.get(name)) is Saved:
            self._make_real([name])
        old = self._names.pop(name) if name in self._names else self._freed[name]
        if reuse.is_fresh or isinstance(old, Blank):
            old = Blank.like(old)
            return Blank(*(layout or (old.shape, old.stride)), old.dtype, old.device)  # type: ignore[call-arg]
        # A trace cannot know yet what the tape will start from, so it counts the copy.
        if name in self._lent and (self._is_traced or is_shared(old)):
            old = private_copy(old)
        return self._globals["reinterpret_tensor"](old, *layout, 0) if layout else old

    def _launch(self, launch: Launch) -> None:
        names, blanks = self._names, []
        for position, name in enumerate(launch.names):
            is_blank = name and type(names.get(name)) is Blank and launch.reads.count(name) == 1
            if is_blank and launch.role_of(position) in ("out", "in_out"):
                blanks.append(position)
        unmade = {launch.names[position] for position in blanks}
        self._make_real([name for name in launch.reads if name not in unmade])
        args, kwargs = eval(launch.code, self._globals, names)
        made = self._call(launch, tuple(blanks), args, kwargs)
        names.update(zip((launch.names[at] or "" for at in blanks), made, strict=True))

    def _call(
        self, launch: Launch, blanks: tuple[int, ...], args: list[Any], kwargs: dict[str, Any]
    ) -> list[Tensor]:
        name = launch.callee.rpartition(".")[2]
        if (
            launch.signature is None
            and blanks
            and name in _FUNCTIONAL
            and "out_dtype" not in kwargs
        ):
            out = TensorSpec(args[-1].shape, args[-1].stride, args[-1].dtype)
            if out.stride == TensorSpec.contiguous(out.shape, out.dtype).stride:
                return [getattr(torch, name)(*args[:-1], **kwargs)]
        if blanks not in launch.kernels:
            launch.kernels[blanks] = self._kernel(launch, blanks, args)
        return dispatch_to_our_mode(launch.kernels[blanks], tuple(args), kwargs)

    def _kernel(self, launch: Launch, blanks: tuple[int, ...], args: list[Any]) -> Kernel:
        function = eval(launch.callee, self._globals)
        roles = {at: launch.role_of(at) for at, each in enumerate(args) if isinstance(each, Tensor)}
        written = tuple(position for position, role in roles.items() if role != "in")
        if launch.signature is None:
            name = launch.callee.rpartition(".")[2].removeprefix("bias_")
            return Kernel(functools.partial(_with_out, function), name, blanks, written)
        refusal = _UNKNOWN if "unknown" in roles.values() else None
        refusal = _VARIES if launch.signature.varies else refusal
        return Kernel(function, FUSED, blanks, written, launch.signature, refusal)


def _with_out(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    function(*args[:-1], **kwargs, out=args[-1])
