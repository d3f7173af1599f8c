"""Text for a terminal or a pipe."""

from __future__ import annotations

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        padded = (
            c.rjust(widths[n]) if n in right else c.ljust(widths[n]) for n, c in enumerate(row)
        )
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, cells))


def printable(text: str) -> str:
    """Keep names from a model or a file from steering the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
