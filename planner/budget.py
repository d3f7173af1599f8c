"""Budgets as people write them."""

import math
import numbers
import re
from fractions import Fraction
from typing import Literal, NamedTuple

from passes.ir.errors import PlannerError

_SIZE = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})\s*(%|b|[kmgt](?:i?b|i)?)")
_EXAMPLES = "Write a size such as 12GB or 12GiB, a share such as 60%, min, or auto."


class Budget(NamedTuple):
    kind: Literal["bytes", "share", "min", "auto"]
    amount: Fraction = Fraction(0)


def parse_budget(budget: float | str) -> Budget:
    if isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        if 0 < budget < 1 or (budget == 1 and isinstance(budget, float)):
            raise PlannerError(f"The budget {budget} is in bytes. {_as_a_share(float(budget))}")
        if not (math.isfinite(budget) and budget >= 1):
            raise PlannerError(f"The budget {budget} is not a number of bytes. {_EXAMPLES}")
        return Budget("bytes", Fraction(int(budget)))
    if not isinstance(budget, str):
        raise PlannerError(f"The budget {budget!r} is neither a number nor text. {_EXAMPLES}")
    text = budget.strip().lower()
    if text in ("min", "auto"):
        return Budget("min" if text == "min" else "auto")
    match = _SIZE.fullmatch(text)
    if re.fullmatch(r"0?\.[0-9]{0,20}[1-9]0{0,20}", text):
        raise PlannerError(f"The budget {budget!r} has no unit. {_as_a_share(float(text))}")
    if not match:
        raise PlannerError(f"The budget {budget!r} {_fault(text)}. {_EXAMPLES}")
    number, unit = Fraction(match[1]), match[2]
    if not number:
        raise PlannerError(f"The budget {budget!r} must be above zero. {_EXAMPLES}")
    if unit == "%":
        return Budget("share", number / 100)
    return Budget("bytes", number * (1024 if "i" in unit else 1000) ** "bkmgt".index(unit[0]))


def _as_a_share(share: float) -> str:
    return f'For that share of the unplanned peak, write "{100 * share:g}%".'


def _fault(text: str) -> str:
    if "," in text:
        return "is ambiguous, since a comma may mark thousands or decimals"
    if text.startswith("-"):
        return "must be above zero"
    return "has no unit" if re.fullmatch(r"[0-9.]+", text) else "is not a size"
