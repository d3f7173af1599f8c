"""Run a call under Python's profiler, to learn its code and what that calls in C."""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType, MappingProxyType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch._library.simple_registry import find_torch_dispatch_rule

from .. import C, Result
from ..compiler import CALLBACKS

# These kernels read values without an op, or choose another kernel under a mode.
_UNSEEN_CHOICES = (
    *("tensor_split", "lstm", "gru", "rnn_", "_pad_packed", "_pack_padded", "ctc_loss"),
    *("linalg_", "svd", "pinverse", "nuclear_norm", "is_pinned", "record_stream"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd", "retain", "_backward"),
)
_CASTS = "bfloat16 bool byte char cpu cuda double float half int long short type"
_SIZES = "dim element_size is_contiguous is_floating_point ndimension nelement numel size stride"
# What these read is part of the signature.
_SETTINGS = """
    is_grad_enabled _set_grad_enabled is_inference_mode_enabled get_default_dtype _is_tracing
    _get_tracing_state _has_torch_function _has_torch_function_unary _has_torch_function_variadic
    _is_torch_function_mode_enabled _get_cudnn_enabled _get_deterministic_algorithms
    _get_privateuse1_backend_name _is_autocast_available is_autocast_enabled set_autocast_enabled
    get_autocast_dtype set_autocast_dtype is_autocast_cache_enabled set_autocast_cache_enabled
    autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache
"""
_BUILTINS = """
    abs all any callable delattr divmod format getattr hasattr id isinstance issubclass iter len
    max min next pow round setattr sorted sum vars
"""
_PLAIN_DATA = (
    dict,
    list,
    tuple,
    set,
    frozenset,
    str,
    int,
    float,
    slice,
    ContextVar,
    MappingProxyType,
)
# Attributes of tensors that can change while their signature stays the same, or without an op.
_UNSIGNED = {"grad", "grad_fn", "is_leaf", "retains_grad", "_version", "_base", "_cdata", "data"}
_MODULE_CALL = nn.Module._call_impl.__code__.co_filename
_BEFORE_A_MODE = find_torch_dispatch_rule.__code__


class Profile:
    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        self.impurity: str | None = None
        self._depth_in_ours = 0

    def run(self, call: Callable[..., Result], args: Any, kwargs: Any) -> Result:
        sys.setprofile(self)
        try:
            return call(*args, **kwargs)
        finally:
            sys.setprofile(None)

    def __call__(self, frame: FrameType, event: str, called: Any) -> None:
        code = frame.f_code
        if self._depth_in_ours or code in CALLBACKS or code is _BEFORE_A_MODE:
            self._depth_in_ours += (event == "call") - (event == "return")
        elif event == "call" and code not in self.codes:
            self.codes.add(code)
            if code.co_filename != _MODULE_CALL and (read := _UNSIGNED.intersection(code.co_names)):
                self.impurity = f"{code.co_qualname} reads {min(read)}"
        elif event == "c_call" and code is not Profile.run.__code__ and not is_pure(called):
            self.impurity = f"{code.co_qualname} calls {called.__qualname__}"


def is_pure(builtin: Any) -> bool:
    """Whether all that it does depends on its arguments, or shows as an op."""
    owner, name = builtin.__self__, builtin.__name__
    home = owner.__name__ if isinstance(owner, ModuleType) else builtin.__module__ or ""
    if isinstance(owner, Tensor) or home.partition(".")[0] == "torch":
        return name in _torch_names()
    if home == "builtins":
        return name in _BUILTINS.split()
    if home == "sys":
        return name == "getrecursionlimit"  # `inspect.signature` bounds a loop with it.
    if isinstance(owner, type):
        return owner is object or issubclass(owner, _PLAIN_DATA)
    return home in ("math", "_operator", "_abc") or isinstance(owner, _PLAIN_DATA)


@functools.cache
def _torch_names() -> frozenset[str]:
    ops = (name.partition(".")[0].split("::") for name in C._dispatch_get_all_op_names())
    aten = {name for space, name in ops if space == "aten" and not name.startswith(_UNSEEN_CHOICES)}
    return frozenset({*aten, *f"{_CASTS} {_SIZES} {_SETTINGS}".split()})
