"""torch's own `checkpoint`, made safe against errors."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """If a forward raises, `checkpoint` of torch 2.11 leaves its hooks and contexts on."""
    errors: list[BaseException] = []
    has_run = False

    def guarded(*args: Any) -> Any:
        nonlocal has_run
        if has_run:
            return function(*args)
        has_run = True
        try:
            return function(*args)
        except BaseException as error:
            errors.append(error)

    output = torch.utils.checkpoint.checkpoint(guarded, *args, **options)
    if errors:
        raise errors.pop()
    return output
