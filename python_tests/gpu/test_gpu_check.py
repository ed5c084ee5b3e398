"""The machinery of `make gpu-check`, and the table made from its results."""

import json
import os
import subprocess
import sys
import time

import pytest

from bench.gpu import entries, names, table
from tools.gpu_check import runner
from tools.gpu_check.plan import Plan


def python(source):
    return [sys.executable, "-c", source]


@pytest.mark.parametrize(
    "commands,status,summary",
    [
        ([python("print('a')"), python("print('b')")], "passed", "b"),
        ([python("exit('broken')"), python("print('b')")], "failed", "broken"),
        ([python("import os; print('a', flush=True); os.kill(os.getpid(), 9)")], "failed", "a"),
        ([["no-such-program"]], "failed", "no-such-program"),
    ],
)
def test_a_step_reports_how_it_ended(tmp_path, commands, status, summary):
    record = runner.run(runner.Step("step", commands, 30), tmp_path)
    assert record["status"] == status
    assert summary in record["summary"]


def test_a_hanging_step_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.1)
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    script = f"trap '' INT; (echo up; sleep 60) > {tmp_path}/pipe & wait"
    record = runner.run(runner.Step("step", [["sh", "-c", script]], 1), tmp_path)
    assert record["status"] == "timed out"
    start = time.monotonic()
    os.set_blocking(pipe, True)
    with open(pipe) as held_open_by_the_child:
        assert held_open_by_the_child.read() == "up\n"
    assert time.monotonic() - start < 30


def test_the_limits_add_up_to_under_eight_minutes(tmp_path):
    stages = Plan(tmp_path, rehearsal=False).stages()
    assert sum(max(s.limit for s in stage) + 2 * runner.GRACE_SECONDS for stage in stages) < 475


def test_every_section_is_timed_alone(tmp_path):
    alone = [stage[0] for stage in Plan(tmp_path, rehearsal=False).stages() if len(stage) == 1]
    words = {word for step in alone if step.name.startswith("time-") for word in step.commands[0]}
    assert words >= entries.SECTIONS.keys()


def timings(*triples):
    return [
        {
            "section": "crossover",
            "case": str(work),
            "work": work,
            "contender": name,
            "normal_us": us,
        }
        for work, *times in triples
        for name, us in zip((names.CUDA, names.TRITON), times, strict=False)
    ]


@pytest.mark.parametrize(
    "rows,expected",
    [
        (timings((10, 1, 2), (1000, 1, 2), (100, 3, 2), (20, 1, 2)), 20),
        (timings((10, 1, 2), (20, 1, 2)), 20),
        (timings((10, 3, 2)), 0),
        (timings((10, 1, 2), (20, 1)), None),
        ([], None),
    ],
)
def test_the_crossover_ends_at_the_first_loss(rows, expected):
    assert table.crossover(rows) == expected


def test_the_page_gets_the_verdicts_but_never_a_rehearsal(tmp_path):
    figures = {
        names.CUDA: {"normal_us": 100, "graph_us": 20, "peak_mb": 7},
        names.COMPILED: {"normal_us": 300, "graph_us": 60},
        names.COMPILED_TF32: {"normal_us": 310, "graph_us": 30},
        names.MATMUL: {"normal_us": 900},
    }
    rows = [
        {"section": section, "case": entry.case, "contender": entry.contender}
        | figures.get(entry.contender, {"error": "broken"})
        for section in ("hard", "large")
        for entry in entries.SECTIONS[section]("cpu")
    ]
    results = {"rehearsal": True, "machine": {"GPU": "G"}, "steps": [], "benchmarks": rows}
    page, original = tmp_path / "gpu.md", table.PAGE.read_text()
    page.write_text(original)
    with pytest.raises(ValueError, match="rehearsal"):
        table.write_page(results, page)
    assert page.read_text() == original

    table.write_page(results | {"rehearsal": False}, page)
    text = page.read_text()
    assert "| 1800×128: 2x the compiled loss | 3.00x | met |" in text
    assert "| The same under CUDA graphs | 1.50x | missed |" in text
    assert "| 65,536×128: as fast as the matmul | not measured |" in text
    assert f"| {names.TRITON} | failed |" in text
    assert text.endswith(original.partition("<!-- end of results -->")[2])


def test_a_rehearsal_writes_its_results(tmp_path):
    out = tmp_path / "results.json"
    command = [sys.executable, "-m", "tools.gpu_check", "--rehearse", "--only", "memcheck-cuda"]
    subprocess.run([*command, "--out", out], cwd=runner.ROOT, check=True, capture_output=True)
    [step] = json.loads(out.read_text())["steps"]
    assert (step["status"], step["summary"]) == ("passed", "cuda: done")
