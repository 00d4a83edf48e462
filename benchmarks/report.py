"""A run as a Markdown table. `report.py RUN.json CHART.svg` also draws it."""

import json
import sys
from pathlib import Path
from typing import Any

from models import WORKLOADS

Run = dict[str, Any]


def _speedup(row: Run) -> float | None:
    peers = [figures["seconds"] for who, figures in row.items() if who != "Tenport"]
    return float(min(peers) / row["Tenport"]["seconds"]) if peers else None


def table(run: Run) -> str:
    rows = run["workloads"]
    names = list(dict.fromkeys(who for row in rows.values() for who in row))
    head = ["Workload", *(f"{who}, µs" for who in names), "Best peer ÷ Tenport", "Floor ÷ Tenport"]
    lines = [[*head, "First call, s", "Peak, MiB"], ["---"] + ["---:"] * (len(head) + 1)]
    for name, row in rows.items():
        work, ratio = WORKLOADS[name], _speedup(row)
        floor = max(work.flops / run["flops"], work.bytes / run["bytes"]) if "flops" in run else 0
        pair = [row[who] for who in ("Tenport", "torch.compile") if who in row]
        lines.append(
            [
                name,
                *(f"{row[who]['seconds'] * 1e6:,.0f}" if who in row else "" for who in names),
                f"{ratio:.2f}×" if ratio else "",
                f"{floor / row['Tenport']['seconds']:.0%}" if floor else "",
                " / ".join(f"{figures['first']:.2f}" for figures in pair),
                " / ".join(f"{f['peak_bytes'] / 2**20:,.0f}" for f in pair if "peak_bytes" in f),
            ]
        )
    note = f"{run['hardware']}. The last two columns are Tenport / torch.compile."
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", note])


def chart(run: Run, path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    ratios = {name: _speedup(row) or 0 for name, row in reversed(run["workloads"].items())}
    figure, axes = pyplot.subplots(figsize=(7, 0.36 * len(ratios) + 1), layout="constrained")
    colours = ["#5b3f9e" if ratio >= 1 else "#b0a8c4" for ratio in ratios.values()]
    axes.bar_label(
        axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.2f×", padding=3
    )
    axes.axvline(1, color="#444", linewidth=1, linestyle="--")
    axes.set_xlabel(
        f"Speed relative to the best peer (right of the line is faster), {run['hardware']}"
    )
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    loaded = json.loads(Path(sys.argv[1]).read_text())
    print(table(loaded))
    chart(loaded, sys.argv[2])
