"""Draw the README's chart from the output of benchmarks/attention.py. Needs matplotlib.

python benchmarks/chart.py benchmarks/h100.json docs/images/speed.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

SERIES = (
    ("default", "infinishim", "#2563d9"),
    ("fa2", "FlashAttention 2", "#a9b1bd"),
    ("fa4", "FlashAttention 4", "#e58a1f"),
)
BAR = 0.27


def main() -> None:
    results, picture = map(Path, sys.argv[1:])
    report = json.loads(results.read_text())
    figure, panels = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for panel, op in zip(panels, ("decode", "prefill"), strict=True):
        rows = {name: row["us"] for name, row in report["rows"].items() if row["op"] == op and "fa2" in row["us"]}
        for place, (key, label, colour) in enumerate(SERIES):
            speeds = [times["fa2"] / times[key] for times in rows.values()]
            bars = panel.barh(
                [at + (place - 1) * BAR for at in range(len(rows))], speeds, BAR, color=colour, label=label
            )
            if key != "fa2":
                panel.bar_label(bars, fmt="%.2f", fontsize=8, padding=2)
        panel.set_yticks(range(len(rows)), [name.removeprefix(f"{op}-") for name in rows])
        panel.set(title=op.capitalize(), xlabel="Speed, relative to FlashAttention 2")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, loc="lower right")
    figure.suptitle(f"Paged attention on {report['gpu']}, bfloat16; longer is faster")
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
