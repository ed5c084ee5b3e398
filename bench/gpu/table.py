"""Turns the results file of `make gpu-check` into Markdown, and may put it into the manual."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from bench.gpu import names
from fastmine.check.peers import RULES

Row = dict[str, Any]
PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
_BLOCK = re.compile(r"(?<=<!-- results -->\n).*?(?=<!-- end of results -->)", re.DOTALL)
_OURS = names.CUDA, names.TRITON, names.CHUNKED
_FACENET = "hard, 1800×128 float32, random, 40 a label"
_LARGE = "hard, 65536×128 bfloat16, random, 8 a label"
_HALF_AIM, _FULL_AIM = ("within 20% of the compiled loss", 1 / 1.2), ("2x the compiled loss", 2)
_DENSE = "8192×128 float32, random, 8 a label"


def _best(rows: list[Row], case: str, contenders: tuple[str, ...], figure: str) -> float | None:
    found = [r.get(figure) for r in rows if r["case"] == case and r["contender"] in contenders]
    return min((value for value in found if value is not None), default=None)


def crossover(rows: list[Row]) -> int | None:
    """The largest B²·D up to which CUDA, launched normally, was never slower than Triton."""
    rows = [row for row in rows if row["section"] == "crossover"]
    wins: dict[int, bool] = {}
    for row in rows:
        cuda, triton = (
            _best(rows, row["case"], (name,), "normal_us") for name in (names.CUDA, names.TRITON)
        )
        if cuda is None or triton is None:
            return None
        wins[row["work"]] = wins.get(row["work"], True) and cuda <= triton
    first_loss = min((work for work, won in wins.items() if not won), default=float("inf"))
    return max((work for work in wins if work < first_loss), default=0) if wins else None


def _table(header: tuple[str, ...], lines: list[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ("---",) * len(header), *lines))


def _targets(rows: list[Row]) -> str:
    def speed(case: str, peers: tuple[str, ...], figure: str, aim: float) -> tuple[str, str]:
        theirs, ours = _best(rows, case, peers, figure), _best(rows, case, _OURS, figure)
        if theirs is None or ours is None:
            return "not measured", ""
        return f"{theirs / ours:.2f}x", "met" if theirs >= aim * ours else "missed"

    compiled = names.COMPILED, names.COMPILED_TF32
    peak = _best(rows, _LARGE, _OURS, "peak_mb")
    memory = ("not measured", "")
    if peak is not None:
        memory = f"{peak:.0f} MB", "met" if peak < 200 else "missed"
    lines = [
        ("1800×128: 2x the compiled loss", *speed(_FACENET, compiled, "normal_us", 2)),
        ("The same under CUDA graphs", *speed(_FACENET, compiled, "graph_us", 2)),
        (
            f"1800×128: 10x {names.METRIC_LEARNING}",
            *speed(_FACENET, (names.METRIC_LEARNING,), "normal_us", 10),
        ),
        ("65,536×128: as fast as the matmul", *speed(_LARGE, (names.MATMUL,), "normal_us", 1)),
        ("65,536×128: under 200 MB", *memory),
        *(
            (
                f"8192×128, {rule}: 2x the compiled loss",
                *speed(f"{rule}, {_DENSE}", compiled, "normal_us", 2),
            )
            for rule in RULES
        ),
        *(
            (f"{case}: {words}", *speed(case, compiled, "normal_us", aim))
            for case in dict.fromkeys(r["case"] for r in rows if r["contender"] == names.CHUNKED)
            for words, aim in [_HALF_AIM if "bfloat16" in case else _FULL_AIM]
        ),
    ]
    return _table(("Target; batch-hard unless named", "Measured", "Verdict"), lines)


def _figures(rows: list[Row]) -> str:
    def cell(row: Row, figure: str) -> str:
        if figure in row:
            return f"{row[figure]:,.1f}"
        return "failed" if "error" in row else "–"

    cases = list(dict.fromkeys(row["case"] for row in rows))
    lines = [
        (
            row["case"],
            row["contender"],
            *(cell(row, f) for f in ("normal_us", "graph_us", "peak_mb")),
        )
        for row in sorted(rows, key=lambda row: cases.index(row["case"]))
    ]
    return _table(("Case", "Contender", "Launched, µs", "CUDA graph, µs", "Peak, MB"), lines)


def sections(results: dict[str, Any]) -> list[str]:
    """The report in Markdown, the most important part first."""
    machine = ", ".join(f"{key} {value}" for key, value in results["machine"].items())
    steps = [(step["name"], step["status"], step["summary"]) for step in results["steps"]]
    parts = [f"`make gpu-check`: {machine}.", _table(("Step", "Status", "Summary"), steps)]
    if results["rehearsal"]:
        parts[0] = f"A rehearsal on the CPU ({machine}). Its figures say nothing about a GPU."
    rows, work = results["benchmarks"], crossover(results["benchmarks"])
    return [
        *parts,
        _targets(rows),
        "The crossover was not measured." if work is None else f"Crossover: B²·D = {work:_}.",
        _figures([row for row in rows if row["section"] != "crossover"]),
    ]


def markdown(results: dict[str, Any]) -> str:
    return "\n\n".join(sections(results)) + "\n"


def write_page(results: dict[str, Any], page: Path) -> None:
    if results["rehearsal"]:
        raise ValueError(
            "these results are of a rehearsal on the CPU, so they stay out of the docs"
        )
    text, found = _BLOCK.subn(lambda _: markdown(results), page.read_text(encoding="utf-8"))
    if found != 1:
        raise ValueError(f"{page} must have one pair of results markers, not {found}")
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.table", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--write", action="store_true", help="also into docs/benchmarks.md")
    options = parser.parse_args()
    try:
        results = json.loads(options.results.read_bytes())
        if options.write:
            write_page(results, PAGE)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(markdown(results))


if __name__ == "__main__":
    main()
