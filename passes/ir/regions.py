"""Module regions: stock `checkpoint` around each call of a module, which runs its Python twice.

A plan names one `path:module_call`. Its action is `checkpoint`, or `offload` if the module's inputs
also wait on the host.
"""

from collections.abc import Mapping

from .names import split_name

MODULE_CALL = "module_call"

Regions = Mapping[str, bool]
"""By path, whether its inputs are offloaded."""


def is_region(node: str) -> bool:
    return split_name(node)[1] == MODULE_CALL


class IllegalRegion(Exception):
    """Its argument has, by path, why running that module twice would show."""
