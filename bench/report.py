"""Turns a benchmark run into the tables and the plot of docs/performance.md.

python -m bench.report RESULTS.json [--print]
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
OURS, MATMUL = "fastmine", "matmul"


class Measure(NamedTuple):
    milliseconds: float
    megabytes: float


Table = dict[str, dict[str, Measure]]  # by case, then by contender


def _tables(results: dict) -> dict[str, Table]:
    tables: dict[str, Table] = defaultdict(lambda: defaultdict(dict))
    for entry in results["benchmarks"]:
        info = entry["extra_info"]
        measure = Measure(1e3 * entry["stats"]["median"], info["megabytes"])
        tables[info["table"]][info["case"]][info["contender"]] = measure
    return tables


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 1 else f"{value:#.2g}"


def _markdown(table: Table) -> str:
    names = list(dict.fromkeys([OURS, MATMUL, *(name for row in table.values() for name in row)]))
    has_peers = len(names) > 2
    header = [
        "Case",
        *names,
        *["Speed-up"] * has_peers,
        "÷ matmul",
        "MB",
        *["Peer's MB"] * has_peers,
    ]
    lines = [header, ["---", *["--:"] * (len(header) - 1)]]
    for case, row in table.items():
        ours = row[OURS]
        cells = [case, *(_figure(row[name].milliseconds) if name in row else "" for name in names)]
        memory = [f"{ours.megabytes:,.0f}"]
        if has_peers:
            best = min(measure for name, measure in row.items() if name not in (OURS, MATMUL))
            cells.append(f"**{best.milliseconds / ours.milliseconds:.1f}x**")
            memory.append(f"{best.megabytes:,.0f}")
        lines.append([*cells, f"{ours.milliseconds / row[MATMUL].milliseconds:.2f}", *memory])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plot(table: Table, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    names = list(next(iter(table.values())))
    colours = ["#0b5cad", "#9a9a9a", "#f2c078", "#e08a1e", "#8fbf8f", "#b58bc4"]
    for number, (name, colour) in enumerate(zip(names, colours, strict=True)):
        places = [case + (number - (len(names) - 1) / 2) * 0.14 for case in range(len(table))]
        times = [row[name].milliseconds for row in table.values()]
        axes.bar(places, times, 0.13, label=name, color=colour)
    axes.set_xticks(range(len(table)), [case.split()[1].rstrip(",") for case in table])
    axes.set(yscale="log", ylabel="milliseconds (log scale)", xlabel="batch × width")
    axes.set_title("Batch-hard triplet loss, forward and backward; lower is better")
    axes.legend(ncols=3, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--print", action="store_true", help="leave the docs as they are")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text(encoding="utf-8"))
    tables = _tables(results)
    processor = results["machine_info"]["cpu"]["brand_raw"]
    parts = {
        "machine": f"Measured on: {processor}, {results['benchmarks'][0]['extra_info']['setup']}."
    }
    parts |= {name: _markdown(table) for name, table in tables.items()}
    print(*parts.values(), sep="\n\n")
    if arguments.print:
        return
    page = PAGE.read_text(encoding="utf-8")
    for name, text in parts.items():
        page = re.sub(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\g<2>", page)
    PAGE.write_text(page, encoding="utf-8")
    _plot(tables["hard"], PAGE.with_name("batch-hard.png"))


if __name__ == "__main__":
    main()
