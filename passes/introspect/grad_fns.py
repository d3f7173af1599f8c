"""What the nodes of an autograd graph have saved, and which results they can make again."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..torch_compat.autograd import (
    next_sequence_number,
    save_named,
    saved_scalar,
    saves_of,
    sequence_number,
)
from ..torch_compat.modes import without_function_modes
from ..torch_compat.tensors import base_of

aten = torch.ops.aten


def context_of(node: Any) -> dict[str, Any]:
    """What a custom Function has stored on its `ctx`."""
    return getattr(node, "__dict__", {})


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose gradient it accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def leaves_of(nodes: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in map(leaf_of, nodes) if leaf is not None]


def saved_by(node: Any) -> Iterator[Any]:
    """What an autograd node holds, without unpacking."""
    return (save.data for save in saves_of([node]))


def is_saved_by_its_maker(tensor: Tensor) -> bool:
    """In a pack hook. To hold such a tensor itself would form a cycle."""
    node: Any = tensor.grad_fn
    if node is None:
        return False
    is_newest = sequence_number(node) >= next_sequence_number() - 1
    return is_newest or getattr(node, "to_save", None) is not None


def maker_of(tensor: Tensor) -> Any:
    """The node of the op that made its storage, if no op has written to it since."""
    node: Any = base_of(tensor).grad_fn
    return node.next_functions[0][0] if type(node).__name__ == "UnsafeViewBackward0" else node


class Recipe(NamedTuple):
    """An op, with the names under which its node saves all that a replay takes."""

    op: Any
    arguments: tuple[str, ...] = ("self",)
    keywords: tuple[str, ...] = ()


_BIAS, _NOTE, _CONVOLUTION = "unsaved bias", "noted argument", "ConvolutionBackward0"
GEOMETRY = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
"""A convolution's arguments after its bias."""
_SCALARS = {"beta", "exponent", "negative_slope", "normalized_shape", "threshold", *GEOMETRY}
RECIPES = {
    "AddmmBackward0": Recipe(aten.addmm.default, (_BIAS, "mat1", "mat2"), ("beta", "alpha")),
    "BmmBackward0": Recipe(aten.bmm.default, ("self", "mat2")),
    _CONVOLUTION: Recipe(aten.convolution.default, ("input", "weight", _BIAS, *GEOMETRY)),
    "CosBackward0": Recipe(aten.cos.default),
    "DivBackward0": Recipe(aten.div.Tensor, ("self", "other")),
    "GeluBackward0": Recipe(aten.gelu.default, keywords=("approximate",)),
    "HardswishBackward0": Recipe(aten.hardswish.default),
    "LeakyReluBackward0": Recipe(aten.leaky_relu.default, ("self", "negative_slope")),
    "MishBackward0": Recipe(aten.mish.default),
    "MmBackward0": Recipe(aten.mm.default, ("self", "mat2")),
    "MulBackward0": Recipe(aten.mul.Tensor, ("self", "other")),
    "NativeBatchNormBackward0": Recipe(
        aten.native_batch_norm.default, ("input", "weight", _BIAS, "result1", "result2")
    ),
    "NativeLayerNormBackward0": Recipe(
        aten.native_layer_norm.default, ("input", "normalized_shape", "weight", "bias", _NOTE)
    ),
    "PowBackward0": Recipe(aten.pow.Tensor_Scalar, ("self", "exponent")),
    "ReluBackward0": Recipe(aten.relu.default, (_NOTE,)),
    "SiluBackward0": Recipe(aten.silu.default),
    "SinBackward0": Recipe(aten.sin.default),
    "SoftplusBackward0": Recipe(aten.softplus.default, ("self", "beta", "threshold")),
}
MASK_SAVES = {"MulBackward0": "other", "NativeDropoutBackward0": "result1"}
"""Where dropout leaves its mask: on the CPU, and on a GPU."""
_NAMED = frozenset({*RECIPES, *MASK_SAVES})
_NOTED = {nn.LayerNorm.forward: "NativeLayerNormBackward0", nn.ReLU.forward: "ReluBackward0"}
"""The node of each of these stock layers lacks one argument: `eps`, and the input."""
_SAVING_THEIR_RESULT = frozenset(
    f"{op}Backward0" for op in ("Exp", "Relu", "SafeSoftmax", "Sigmoid", "Softmax", "Tanh")
)


def by_name(nodes: Iterable[Any]) -> dict[str, Any]:
    """Those with a recipe or a mask, oldest first, by names such as `MulBackward0 2/3`."""
    own = sorted((node for node in nodes if type(node).__name__ in _NAMED), key=sequence_number)
    kinds = [type(node).__name__ for node in own]
    totals, seen, named = Counter(kinds), dict.fromkeys(kinds, 0), {}
    for kind, node in zip(kinds, own, strict=True):
        seen[kind] += 1
        named[f"{kind} {seen[kind]}/{totals[kind]}"] = node
    return named


def mask_name(name: str) -> str | None:
    """What a plan calls the mask of the node with this name, if such a node can have one."""
    save = MASK_SAVES.get(name.split()[0])
    return save and f"{name} {save}"


def names_a_mask(name: str) -> bool:
    return name.count(" ") == 2


def mask_of(node: Any) -> Any:
    """The save in which it may hold one. None if autograd would refuse it, for a later write."""
    name = MASK_SAVES[type(node).__name__]
    try:
        if (save := save_named(node, name)).unpack_hook is not None:
            return None
        saved_scalar(node, name)  # This unpacks it, which checks its version.
    except RuntimeError:
        return None
    return save


def needs_a_note(name: str) -> bool:
    return name.split()[0] in _NOTED.values()


def takes_a_note(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) in _NOTED


def note(forward: Any, output: Tensor, argument: Callable[[], Any]) -> None:
    """Give the node of such a layer its missing argument, as soon as `forward` has returned."""
    with without_function_modes():
        node: Any = output.grad_fn
    if type(node).__name__ == _NOTED[forward.__func__]:
        node.metadata[_NOTE] = argument


def _next_node(node: Any, recipe: Recipe, position: int) -> Any:
    """The one that gets the gradient of this argument."""
    return node.next_functions[sum(n not in _SCALARS for n in recipe.arguments[:position])][0]


def call_of(
    node: Any, operand_in: Callable[[Any], Any], first: int
) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The op that made it, with its arguments. None unless `operand_in` finds each in a save.

    No node from before the sequence number `first` is asked.
    """
    if (recipe := RECIPES.get(kind := type(node).__name__)) is None:
        return None
    args: list[Any] = []
    for name in recipe.arguments:
        if name in _SCALARS:
            argument = saved_scalar(node, name)
        elif name is _NOTE:
            argument = (noted := node.metadata.get(_NOTE)) and noted()
        elif name is _BIAS:  # It is not saved, but a weight's own node holds it.
            if kind == _CONVOLUTION and saved_scalar(node, "bias_sym_sizes_opt") == (0,):
                args.append(None)
                continue
            argument = leaf_of(_next_node(node, recipe, len(args)))
        elif (argument := operand_in(save_named(node, name))) is None:
            maker = _next_node(node, recipe, len(args))
            if type(maker).__name__ in _SAVING_THEIR_RESULT and sequence_number(maker) >= first:
                argument = operand_in(save_named(maker, "result"))
        if argument is None:
            return None
        args.append(argument)
    kwargs = {name: saved_scalar(node, name) for name in recipe.keywords} if recipe.keywords else {}
    return recipe.op, tuple(args), kwargs
