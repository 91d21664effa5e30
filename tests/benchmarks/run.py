"""Measure fabricore beside its peers. Each bench_*.py here has a `measure()` that returns rows."""

import argparse
import importlib
import os
import platform
import statistics
from pathlib import Path

import torch

HERE = Path(__file__).parent
UNITS = {"s": [("s", 1), ("ms", 1e-3), ("µs", 1e-6)], "B": [("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1)]}


def show(samples, unit):
    """The median, and half the interquartile range as a share of it."""
    median = statistics.median(samples)
    name, scale = next((pair for pair in UNITS[unit] if median >= 0.9995 * pair[1]), UNITS[unit][-1])
    if len(samples) < 3:
        return f"{median / scale:.3g} {name}"
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return f"{median / scale:.3g} {name} ±{(high - low) / 2 / median:.0%}"


def table(rows):
    lines = ["| Work | fabricore | Peer | Peer's | Ratio | Target |", "|---|---|---|---|---|---|"]
    for row in rows:
        ratio = f"{row.ratio:.3g} of it" if row.at_most else f"{row.ratio:.3g}x"
        target = "" if row.target is None else f"at most {row.target:g}" if row.at_most else f"{row.target:g}x"
        cells = [row.work, show(row.ours, row.unit), row.peer, show(row.theirs, row.unit), ratio, target]
        lines.append(f"| {' | '.join(cells)}{'' if row.is_met else ' **missed**'} |")
    return "\n".join(lines)


def table_for_the_manual(rows):
    """Without targets, and with one kind of ratio: above 1, fabricore takes less time or memory."""
    lines = ["| Work | fabricore | Peer | Peer's | Ratio |", "|---|---|---|---|---|"]
    for row in rows:
        ratio = statistics.median(row.theirs) / statistics.median(row.ours)
        cells = [row.work, show(row.ours, row.unit), row.peer, show(row.theirs, row.unit), f"{ratio:.3g}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(rows, path):
    from matplotlib.figure import Figure

    lines = {}
    for row in rows:
        lines.setdefault("fabricore", {})[row.size] = statistics.median(row.ours)
        lines.setdefault(row.peer, {})[row.size] = statistics.median(row.theirs)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        axes.loglog(list(points), [seconds * 1e6 for seconds in points.values()], marker="o", label=name)
    axes.set(xlabel="bytes", ylabel="microseconds", title=rows[0].work)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    names = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="where the table and the plot go")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

    report = [
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}"
    ]
    print(report[0])
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or names:
        rows = importlib.import_module(f"bench_{name}").measure()
        listed = [row for row in rows if row.size is None]
        report.append(f"### {name.capitalize()}\n\n{table(listed)}")
        (arguments.out / f"{name}.md").write_text(table_for_the_manual(listed) + "\n")
        print(f"\n{report[-1]}", flush=True)
        if drawn := [row for row in rows if row.size is not None]:
            plot(drawn, arguments.out / f"{name}.png")
    (arguments.out / "results.md").write_text("\n\n".join(report) + "\n")


if __name__ == "__main__":
    main()
