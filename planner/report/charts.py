"""The shapes of the report's two kinds of chart. The page's template draws them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from passes.ir.problem import Profile
from passes.ir.units import format_bytes

COLORS = {
    "parameters": "#4477aa",
    "buffers": "#66ccee",
    "optimizer state": "#aa3377",
    "inputs": "#bbbbbb",
    "held output": "#228833",
    "gradients": "#ccbb44",
    "communication": "#ee6677",
    "states in transit": "#882255",
    "activations": "#ee7733",
    "temporaries": "#888888",
}
LEFT, RIGHT, TOP, BOTTOM = 70, 496, 16, 250
_COLUMNS = 300


class Point(NamedTuple):
    peak_bytes: int
    overhead: float


def memory_chart(kinds: Mapping[str, Profile], budget: int, top: int, turn: int) -> dict[str, Any]:
    total = np.sum(list(kinds.values()), axis=0)
    # Each column shows its fullest op index, so that thinning never hides the peak.
    edges = np.linspace(0, len(total), min(_COLUMNS, len(total)) + 1).astype(int)
    groups = np.split(np.arange(len(total)), edges[1:-1])
    op_indices = np.array([group[total[group].argmax()] for group in groups])
    xs, areas, floor = np.linspace(LEFT, RIGHT, len(op_indices)), {}, np.zeros(len(op_indices))
    for kind in (kind for kind in COLORS if kind in kinds):
        roof = floor + kinds[kind][op_indices]
        areas[kind] = _points([*xs, *xs[::-1]], [_y(n, top) for n in (*roof, *floor[::-1])])
        floor = roof
    return {
        "axis": _axis(top, lambda value: format_bytes(int(value))),
        "areas": areas,
        "budget": budget <= top and _y(budget, top),
        "turn": round(LEFT + (RIGHT - LEFT) * turn / len(total), 1),
    }


def cost_chart(curve: Sequence[Point], chosen: Point) -> dict[str, Any]:
    peaks, overheads = zip(*sorted({*curve, chosen}), strict=True)
    top, low, high = 1.1 * max(0.01, *overheads), peaks[0], peaks[-1]

    def x(nbytes: float) -> float:
        return round(LEFT + 10 + (RIGHT - LEFT - 20) * (nbytes - low) / max(1, high - low), 1)

    return {
        "axis": _axis(top, "+{:.1%}".format),
        "curve": _points([*map(x, peaks)], [_y(overhead, top) for overhead in overheads]),
        "chosen": (x(chosen.peak_bytes), _y(chosen.overhead, top)),
        "peaks": [(x(n), format_bytes(int(n))) for n in np.linspace(low, high, 5)],
    }


def _axis(top: float, label: Callable[[float], str]) -> list[tuple[float, str]]:
    return [(_y(value, top), label(value)) for value in np.linspace(0, top, 5)]


def _y(value: float, top: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * value / top, 1)


def _points(xs: Sequence[float], ys: Sequence[float]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
