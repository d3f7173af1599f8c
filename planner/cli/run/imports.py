"""Call a function right after a module has been imported."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[Any], None]


def after_import(callbacks: Mapping[str, Callback]) -> None:
    """By module. For one that is imported already, it is called at once."""
    waiting = {name: callback for name, callback in callbacks.items() if name not in sys.modules}
    sys.meta_path.insert(0, _Finder(waiting))
    for name in callbacks.keys() - waiting.keys():
        callbacks[name](sys.modules[name])


class _Finder:
    def __init__(self, callbacks: dict[str, Callback]) -> None:
        self._callbacks = callbacks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (callback := self._callbacks.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:  # A library may look for a module without importing it.
            self._callbacks[name] = callback
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                callback(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec
