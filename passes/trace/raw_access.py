"""Find writes that bypass the dispatcher: Triton, C++ extensions, ctypes and NumPy."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from ..torch_private import Unobserved

_HANDS_OUT_MEMORY = {"data_ptr", "numpy", "__array__", "__dlpack__"}


class RawAccess(TorchFunctionMode):
    """Reports tensors whose memory Python takes hold of, or whose values it reads directly."""

    def __init__(
        self, on_exposed: Callable[[Tensor, str], None], on_read: Callable[[Tensor, str], None]
    ) -> None:
        super().__init__()
        self._on_exposed, self._on_read = on_exposed, on_read

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _HANDS_OUT_MEMORY:
            self._on_exposed(args[0], name)
        elif name == "tolist":
            self._on_read(args[0], name)
        return func(*args, **(kwargs or {}))


def checksum(storage: UntypedStorage) -> int:
    """Catches what `RawAccess` cannot: C++ that is handed the tensor itself."""
    with Unobserved():
        host = storage.cpu()
    if not host.nbytes():
        return 0
    return zlib.crc32((ctypes.c_char * host.nbytes()).from_address(host.data_ptr()))
