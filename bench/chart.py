"""Draw each case's speed against the best baseline, a row for each list.

pip install matplotlib
einsmith bench --cases LIST.json --against TIMES.json --json > LIST.jsonl
python bench/chart.py *.jsonl > docs/speed.svg
"""

import fileinput
import json
import random
import statistics
import sys
from collections import defaultdict

import matplotlib.pyplot as plt

TICKS = [0.5, 1, 2, 4, 8, 16]


def main() -> None:
    ratios: dict[str, list[float]] = defaultdict(list)
    with fileinput.input() as lines:
        for case in map(json.loads, lines):
            ratios[case["list"]].append(case["best_us"] / case["us"])

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, axes = plt.subplots(figsize=(8, 1 + 0.55 * len(ratios)), layout="constrained")
    jitter = random.Random(0)
    for row, values in enumerate(ratios.values()):
        heights = [row + jitter.uniform(-0.25, 0.25) for _ in values]
        axes.plot(values, heights, ".", color="tab:blue", alpha=0.5)
        axes.vlines(statistics.geometric_mean(values), row - 0.4, row + 0.4, color="black")
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(TICKS, [f"{tick}×" for tick in TICKS])
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.set_xlabel("The best baseline's time over einsmith's: each case, and the geometric mean")
    figure.savefig(sys.stdout, format="svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
