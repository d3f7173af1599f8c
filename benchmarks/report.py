"""Turn the measured results into the tables of docs/benchmarks.md and the README's picture."""

import re
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {
    "blocks": ("whole blocks", "tab:orange", "s"),
    "selective": ("selective checkpointing", "tab:green", "^"),
    "compile": ("compile, no fusion", "tab:purple", "D"),
    "inductor": ("compile, Inductor", "tab:gray", "x"),
}


def percent(quartiles):
    low, middle, high = (100 * (ratio - 1) for ratio in quartiles)
    return f"{middle:+.0f}% ({low:+.0f} to {high:+.0f})"


def verdict(row):
    if not row["theirs"]:
        return ""
    if not row["ours"]:
        return "**their peak is out of our reach**"
    low, _, high = row["ours_over_theirs"]
    return "ours" if high < 1 else "**theirs**" if low > 1 else "within noise"


def table(results):
    lines = []
    for name, result in results.items():
        lines += [
            f"**{name}**: {result['peak_bytes'] / 1e6:.0f} MB and {result['seconds']:.2f} s "
            f"unplanned, {result['rounds']} rounds.\n",
            "| Peer | Its peak | Its time | Gradients | Our peak | Our time | Predicted | Faster |",
            "| --- " * 8 + "|",
        ]
        for row in result["rows"]:
            theirs, ours = row["theirs"], row["ours"]
            cells = [row["peer"] if theirs else "(`min`)", "", "", "", "", "", "", verdict(row)]
            if theirs:
                cells[1:4] = f"{theirs['peak']:.2f}", percent(theirs["time"]), theirs["gradients"]
            if ours:
                assert ours["gradients"] == "equal"
                cells[4:7] = (
                    f"{ours['peak']:.2f}",
                    percent(ours["time"]),
                    f"{ours['predicted']:+.0%}",
                )
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


def headlines(results):
    rows = [row for result in results.values() for row in result["rows"] if row["ours"]]
    blocks = [row for row in rows if "blocks" in row["peer"]]
    ours, theirs = (sum(row[side]["time"][1] - 1 for row in blocks) for side in ("ours", "theirs"))
    errors = [abs(row["ours"]["time"][1] - 1 - row["ours"]["predicted"]) for row in rows]
    return (
        f"At the peaks of whole blocks, our extra time sums to {ours / theirs:.2f} of theirs.\n"
        f"Predicted overhead is {100 * statistics.mean(errors):.1f} points from measured, on "
        f"average over {len(errors)} plans.\n"
    )


def draw(results):
    figure, grid = plt.subplots(2, (len(results) + 2) // 2, figsize=(13, 6), layout="constrained")
    for axes, (name, result) in zip(grid.flat, results.items(), strict=False):

        def plot(points, label, color, marker, line, axes=axes):
            points = sorted((100 * p["peak"], *(100 * (t - 1) for t in p["time"])) for p in points)
            peak, low, middle, high = zip(*points, strict=True)
            axes.plot(peak, middle, marker=marker, color=color, label=label, ls=line, markersize=4)
            axes.vlines(peak, low, high, color=color, alpha=0.35)

        unplanned = {"peak": 1, "time": [1, 1, 1]}
        rows = result["rows"]
        plot([unplanned, *(r["ours"] for r in rows if r["ours"])], "planner", "tab:blue", "o", "-")
        for key, style in PEERS.items():
            points = [r["theirs"] for r in rows if key in r["peer"]]
            if right := [point for point in points if point["gradients"] != "wrong"]:
                plot(right, *style, "--")
        axes.set(title=name, xlabel="peak, % of unplanned", ylabel="extra step time, %")
        axes.grid(alpha=0.25)
    legend = {}
    for axes in grid.flat:
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    for axes in grid.flat[len(results) :]:
        axes.axis("off")
    grid.flat[-1].legend(legend.values(), legend.keys(), loc="center", frameon=False)
    figure.savefig(DOCS / "time-against-memory.png", dpi=100)


def publish(results):
    draw(results)
    page = DOCS / "benchmarks.md"
    generated = f"\n{headlines(results)}\n{table(results)}"
    between = r"(?<=<!-- results -->).*(?=<!-- end of results -->)"
    page.write_text(re.sub(between, lambda _: generated, page.read_text(), flags=re.DOTALL))
