"""What the tracer and the runtime must agree on about an op: its name, writes and legality."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cost_models.flops import MATRIX_FAMILIES, family_of
from cost_models.op_facts import (
    ALLOCATIONS,
    DECOMPOSITIONS,
    FILL_ALL_RESULTS,
    NEVER_REPEAT,
    RESIZES,
    UNDECLARED_VIEWS,
    stem,
)

from ..torch_compat.ops import declares_effects, python_kernel_of, schema_of
from .reachable import has_state
from .tensors import is_plain, tensors_in

STAND_INS = "planner_cuda"
"""The namespace of ops that stand for CUDA kernels in a trace."""

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


@dataclass(frozen=True, slots=True)
class OpInfo:
    name: str
    label: str
    """Stands in node names. Kernels that do one job share it, so that a plan survives a move."""
    is_view: bool = False
    allocates: bool = True
    only_allocates: bool = False
    is_random: bool = False
    is_collective: bool = False
    is_custom: bool = False
    is_foreign: bool = False
    """It is from another library, so it may draw without saying so."""
    has_effects: bool = False
    """Beyond what it writes."""
    fills_results: bool = False
    """All of them. Others may leave their later results, such as seeds, partly unwritten."""
    varies: bool = False
    """Its bits may change from run to run."""
    is_heavy: bool = False
    is_decomposition: bool = False
    reads_values: bool = False
    """A value decides Python's control flow or an output's size."""
    takes_indices: bool = False
    written: tuple[tuple[int, str], ...] = ()
    """Position and name of each argument that it writes."""
    writes_only_if: int | None = None
    generator_position: int | None = None
    seeded: Callable[..., Any] | None = None
    """The op, or its overload, that takes a generator."""
    dropout_position: int | None = None
    refusal: str | None = None
    """Why it must not be replayed."""

    def draws(self, args: Sequence[Any]) -> bool:
        """Attention counts as random even without dropout."""
        at = self.dropout_position
        return self.is_random and (at is None or (at < len(args) and bool(args[at])))

    def may_draw(self, args: Sequence[Any]) -> bool:
        return self.is_foreign or self.draws(args)

    def written_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if not self.written or (self.writes_only_if is not None and not args[self.writes_only_if]):
            return []
        return tensors_in(args[i] if i < len(args) else kwargs.get(key) for i, key in self.written)


class Launch:
    """An op that the dispatcher does not know, and that says itself what it does."""

    namespace = "compiled"
    info: OpInfo


class _OpTable(dict[Any, OpInfo]):
    def __missing__(self, op: Any) -> OpInfo:
        if isinstance(op, Launch):  # It must not outlive its graph.
            return op.info
        self[op] = _describe(op)
        return self[op]


OPS = _OpTable()


def _describe(op: Any) -> OpInfo:
    schema = schema_of(op)
    if schema is None:
        return OpInfo(op.name(), op.name(), refusal=f"{op.name()} runs Python code of its own")
    namespace, name = schema.name.split("::")
    returns_tensors = [r for r in schema.returns if "Tensor" in str(r.type)]
    aliased = [r.alias_info for r in returns_tensors if r.alias_info]
    if namespace in ("prim", "profiler") or name in UNDECLARED_VIEWS:
        return OpInfo(name, name, is_view=True)
    if namespace == "aten" and aliased and not schema.is_mutable:
        return OpInfo(name, name, is_view=True)

    names = [argument.name for argument in schema.arguments]
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    refusal = writes_only_if = None
    is_foreign = namespace not in ("aten", STAND_INS)
    has_effects = is_foreign and _has_effects(op)
    varies = torch.Tag.nondeterministic_bitwise in op.tags or name in NEVER_REPEAT
    if namespace in _COLLECTIVES:
        refusal = f"{name} is a collective, which every rank must run exactly once"
        if namespace == "c10d":  # These schemas do not declare their writes.
            written = [a.name for a in schema.arguments if "Tensor" in str(a.type)]
    elif has_effects or (is_foreign and (schema.is_mutable or aliased or not returns_tensors)):
        refusal = f"{schema.name} is a custom op that has effects of its own"
    elif name in RESIZES or any(a.is_out for a in schema.arguments):
        refusal = f"{name} may resize or replace a storage"
    if varies:
        refusal = f"{name} may give other bits when it is run again"
    updates_statistics = "running_mean" in names and ("training" in names or "stats" in name)
    if updates_statistics and not written and "backward" not in name:
        written = ["running_mean", "running_var"]  # Batch norm's schemas leave them out too.
        writes_only_if = names.index("training") if "training" in names else None
    return OpInfo(
        name=name,
        label=_label(name),
        allocates=len(returns_tensors) > len(aliased),
        only_allocates=name in ALLOCATIONS,
        is_decomposition=name in DECOMPOSITIONS,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_collective=namespace in _COLLECTIVES,
        is_custom=namespace != "aten",
        is_foreign=is_foreign,
        fills_results=name in FILL_ALL_RESULTS,
        varies=varies,
        has_effects=has_effects,
        is_heavy=family_of(name).startswith(MATRIX_FAMILIES),
        reads_values=bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        ),
        takes_indices=namespace == "aten" and any(map(_is_an_index, schema.arguments)),
        written=tuple((names.index(key), key) for key in written),
        writes_only_if=writes_only_if,
        generator_position=names.index("generator") if "generator" in names else None,
        seeded=_seeded(op, names) if torch.Tag.nondeterministic_seeded in op.tags else None,
        dropout_position=names.index("dropout_p") if "dropout_p" in names else None,
        refusal=refusal,
    )


def _has_effects(op: Any) -> bool:
    # An object or a raw handle may hold any state.
    types = [str(argument.type) for argument in schema_of(op).arguments]
    takes_an_object = any("__torch__" in each or "PyObject" in each for each in types)
    return has_state(python_kernel_of(op)) or declares_effects(op) or takes_an_object


def _is_an_index(argument: Any) -> bool:
    return argument.name in ("index", "indices", "target") and "Tensor" in str(argument.type)


def _seeded(op: Any, names: list[str]) -> Any:
    def signature(overload: Any) -> list[tuple[str, str]]:
        arguments = schema_of(overload).arguments
        return [(a.name, str(a.type)) for a in arguments if a.name != "generator"]

    overloads = (getattr(op.overloadpacket, form) for form in op.overloadpacket.overloads())
    twins = (o for o in overloads if len(schema_of(o).arguments) > len(signature(o)))
    return (
        op
        if "generator" in names
        else next((o for o in twins if signature(o) == signature(op)), None)
    )


def _label(name: str) -> str:
    for shared in ("attention", "batch_norm"):
        if shared in name:
            return shared
    return stem(name)


def refusal_for(info: OpInfo, tensors: list[Tensor]) -> str | None:
    """Why this call of the op, on these tensors, must not be replayed."""
    if info.refusal:
        return info.refusal
    for tensor in tensors:
        if not is_plain(tensor):
            return f"{info.name} works on a sparse, conjugated or subclassed tensor"
    return None


_SPECTRAL_CALLS = {"svdvals", "eigvalsh", "eigvals", "matrix_norm", "matrix_rank", "cond", "pinv"}
_SPECTRAL_CALLS |= {"svd", "eigh", "eig", "pinverse", "nuclear_norm", "svd_lowrank", "pca_lowrank"}
_SPECTRAL_CALLS |= {"lobpcg", "lstsq"}
_MATMUL_CALLS = {"matmul", "__matmul__", "__rmatmul__", "linear"}


def changes_under_a_mode(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call gives other bits under a dispatch mode, and so must not be recorded.

    torch takes any mode for a tensor subclass, and then picks kernels that are differentiable: it
    computes singular vectors too, folds a broadcast matmul, or uses another derivative of `prod`.
    """
    if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        return True
    name = getattr(func, "__name__", "").removeprefix("linalg_")
    if name in _MATMUL_CALLS:
        pair = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][:2]
        if len(pair) < 2 or any(t.dim() != 3 or t.is_nested for t in pair):
            return False
        return len(pair[0]) != len(pair[1]) and any(
            len(t) == 1 and not t.requires_grad for t in pair
        )
    if name == "norm":
        order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
        return order == "nuc" or (func is torch.linalg.norm and order in (2, -2))
    return name in _SPECTRAL_CALLS
