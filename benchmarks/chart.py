"""Draw the README's chart from the output of benchmarks/sweep.py. Needs matplotlib.

python benchmarks/chart.py benchmarks/sweep.json docs/images/speed.png
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

KINDS = {
    "decode": "Decode",
    "draft": "2 to 8 draft tokens",
    "turn": "Short turn, long prefix",
    "chunk": "Chunk of a prompt",
    "fresh": "Whole prompts",
    "mixed": "Prompts among decodes",
}


def main() -> None:
    results, picture = map(Path, sys.argv[1:])
    report = json.loads(results.read_text())
    figure, panel = plt.subplots(figsize=(10, 3.8), layout="constrained")
    for place, kind in enumerate(KINDS):
        speeds = [row["speed"] for name, row in report["rows"].items() if f"-{kind}-" in name]
        heights = [place + (at / len(speeds) - 0.5) * 0.4 for at in range(len(speeds))]
        panel.scatter(speeds, heights, s=18, color="#2563d9", alpha=0.7, linewidths=0)
        mean = statistics.geometric_mean(speeds)
        panel.vlines(mean, place - 0.3, place + 0.3, color="#e58a1f", linewidth=2.5)
        panel.annotate(f"{mean:.2f}x", (mean, place - 0.32), ha="center", fontsize=9)
    panel.axvline(1, color="#6b7280", linewidth=0.8)
    panel.set_xscale("log")
    panel.minorticks_off()
    low, high = panel.get_xlim()
    ticks = [tick for tick in (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 3) if low <= tick <= high]
    panel.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    panel.set_yticks(range(len(KINDS)), list(KINDS.values()))
    panel.set_ylim(len(KINDS) - 0.5, -0.7)
    panel.set_xlabel("Speed against the faster of FlashAttention 3 and FlashInfer. A dot is a shape, a bar their mean")
    panel.set_title(f"infinishim on {len(report['rows'])} drawn shapes, {report['gpu']}, bfloat16")
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
