"""Turn the measured results into the table of docs/benchmarks.md and the README's picture."""

import re
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
BLOCKS = "third|all blocks"
COMPILED = "compiled_"
PEERS = {
    BLOCKS: ("whole blocks", "tab:orange", "s"),
    "selective": ("selective checkpointing", "tab:green", "^"),
    "compile": ("compile, no fusion", "tab:purple", "D"),
    "inductor": ("Inductor's memory budget", "tab:gray", "x"),
}


MARKS = {"equal": "", "not bitwise": "†", "wrong": "‡"}


def extra(side):
    return side["time"][1] - 1


def cell(row):
    theirs, ours = row["theirs"], row["ours"]
    assert not ours or ours["gradients"] == "equal"
    if not theirs:
        return f"{ours['peak']:.2f}: {100 * extra(ours):.0f}"
    start = f"{theirs['peak']:.2f}: {100 * extra(theirs):z.0f}{MARKS[theirs['gradients']]}"
    if not ours:
        return f"**{start}, out of our reach**"
    low, _, high = row["ours_over_theirs"]
    text = f"{start} {'>' if high < 1 else '<' if low > 1 else '≈'} {100 * extra(ours):.0f}"
    return f"**{text}**" if low > 1 else text


def table(results):
    peers = list(dict.fromkeys(row["peer"] for each in results.values() for row in each["rows"]))
    lines = [["Model", *peers], ["---"] * (1 + len(peers))]
    for name, result in results.items():
        cells = {row["peer"]: cell(row) for row in result["rows"]}
        lines.append([name, *(cells.get(peer, "") for peer in peers)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def useful_blocks(rows):
    """More blocks at the same peak are a loss that nobody would take."""
    lowest = 1
    for row in rows:
        if re.search(BLOCKS, row["peer"]) and row["ours"] and row["theirs"]["peak"] < 0.99 * lowest:
            lowest = row["theirs"]["peak"]
            yield row


def share_of_blocks(results):
    blocks = [row for result in results for row in useful_blocks(result["rows"])]
    ours, theirs = (sum(extra(row[side]) for row in blocks) for side in ("ours", "theirs"))
    return f"{ours / theirs:.2f}" if blocks else "an unmeasured share"


def compiled_headlines(results):
    """A share has no meaning where checkpointing is faster than the unplanned step."""
    slower = {n: r for n, r in results.items() if extra(r["rows"][0]["theirs"]) > 0}
    shares = ", ".join(f"{share_of_blocks([own])} on `{name}`" for name, own in slower.items())
    plans = [row["ours"] for own in results.values() for row in own["rows"] if row["ours"]]
    errors = [100 * abs(extra(plan) - plan["predicted"]) for plan in plans]
    return (
        f"At the peaks of whole blocks, our extra time is this share of theirs:\n{shares}.\n"
        f"Predictions are {statistics.mean(errors):.1f} points from the measured on average, and "
        f"{max(errors):.1f} at worst.\n"
    )


def headlines(results):
    def share(is_wide):
        return share_of_blocks(r for n, r in results.items() if n.startswith("wide") == is_wide)

    rows = [row for result in results.values() for row in result["rows"] if row["ours"]]
    errors = [100 * abs(extra(row["ours"]) - row["ours"]["predicted"]) for row in rows]
    spreads = [50 * (row["ours"]["time"][2] - row["ours"]["time"][0]) for row in rows]
    return (
        f"At the peaks of whole blocks, our extra time sums to {share(False)} of theirs on the "
        f"small models, and to\n{share(True)} on the wide ones. A typical interval is "
        f"±{statistics.median(spreads):.1f} points. Over {len(errors)} plans, the predicted extra "
        f"time is\n{statistics.mean(errors):.1f} points from the measured, on average.\n"
    )


def draw(results):
    figure, grid = plt.subplots(-(-len(results) // 3), 3, figsize=(8, 9), layout="constrained")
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
            points = [r["theirs"] for r in rows if re.search(key, r["peer"])]
            if right := [point for point in points if point["gradients"] != "wrong"]:
                plot(right, *style, "--")
        axes.set_title(name)
        axes.grid(alpha=0.25)
    legend = {}
    for axes in grid.flat:
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    for axes in grid.flat[len(results) :]:
        axes.axis("off")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("peak memory, % of the unplanned step's")
    figure.supylabel("extra step time, %")
    figure.savefig(DOCS / "time-against-memory.png", dpi=110)


def publish(results):
    draw(results)
    page = DOCS / "benchmarks.md"
    for marker, headline in ("results", headlines), ("compiled", compiled_headlines):
        own = {n: r for n, r in results.items() if n.startswith(COMPILED) == (marker == "compiled")}
        between = rf"(?<=<!-- {marker} -->).*(?=<!-- end of {marker} -->)"
        before, after = re.split(between, page.read_text(), flags=re.DOTALL)
        page.write_text(f"{before}\n{headline(own)}\n{table(own)}{after}")
