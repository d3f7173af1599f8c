"""Train a PyTorch model inside a byte budget, bit for bit as before.

plan = optimize(model, sample_input, budget="12GB")
model = plan.apply(model)
"""

import importlib
from typing import TYPE_CHECKING, Any

from .shadowing import check_not_shadowed

if TYPE_CHECKING:
    from passes.ir.errors import BudgetError, PlannerError, PlanWarning

    from .api import analyze, optimize, sliced_loss, to_device
    from .integrations.accelerate import plan_accelerate
    from .integrations.functions import within
    from .integrations.lightning import lightning_callback
    from .integrations.transformers import plan_trainer
    from .measurement import measure
    from .plan import Plan

# Loaded on first use, so that the command line can answer `--help` without importing torch.
_DEFINED_IN = {
    **dict.fromkeys(["BudgetError", "PlannerError", "PlanWarning"], "passes.ir.errors"),
    **dict.fromkeys(["analyze", "optimize", "sliced_loss", "to_device"], ".api"),
    "Plan": ".plan",
    "lightning_callback": ".integrations.lightning",
    "measure": ".measurement",
    "plan_accelerate": ".integrations.accelerate",
    "plan_trainer": ".integrations.transformers",
    "within": ".integrations.functions",
}
__all__ = sorted(_DEFINED_IN)

check_not_shadowed()


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINED_IN[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
