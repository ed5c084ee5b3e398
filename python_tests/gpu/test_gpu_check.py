"""The machinery of `make gpu-check`, and the table made from its results."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from bench.gpu import entries, names, table
from python_tests.systems import HAS_COMPILER, windows_lacks
from tools.gpu_check import plan, runner
from tools.gpu_check.plan import Plan
from tools.gpu_compile.cuda import misplaced_float64


def python(source):
    return [sys.executable, "-c", source]


@windows_lacks("process groups")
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


@windows_lacks("process groups")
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


@pytest.mark.usefixtures("interruptible")
@windows_lacks("process groups")
def test_a_run_out_of_time_loses_only_its_last_steps(tmp_path):
    quick, slow = ["true"], ["sleep", "60"]
    stages = [
        [("slow", slow, 0.2), ("quick", quick, 30)],
        [("cut", slow, 30)],
        [("last", quick, 30)],
    ]
    steps = [[runner.Step(name, [line], limit) for name, line, limit in stage] for stage in stages]
    ends = {record["name"]: record["status"] for record in runner.run_stages(steps, 1.5, tmp_path)}
    assert ends == {"quick": "passed", "slow": "timed out", "cut": "timed out", "last": "not run"}


@windows_lacks("process groups")
def test_failures_are_named_though_a_test_hangs_and_the_run_is_cut_short(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # this test's own
    (tmp_path / "test_kernels.py").write_text(
        "import os, signal, time\n"
        "def test_hung(): time.sleep(60)\n"
        "def test_wrong(): assert 1 == 2\n"
        "def test_cut():\n"
        f"    log = {str(tmp_path / 'step.log')!r}\n"
        "    while 'test_wrong' not in open(log).read(): time.sleep(0.01)\n"
        "    os.killpg(0, signal.SIGKILL)\n"
    )
    command = [sys.executable, "-m", "pytest", str(tmp_path), *plan.pytest_options(0, 1)]
    failures = runner.run(runner.Step("step", [command], 50), tmp_path)["failures"]
    assert [line.split("::")[1].split()[0] for line in failures] == ["test_hung", "test_wrong"]


@windows_lacks("sched_getaffinity")
def test_the_verdicts_come_within_eight_minutes_even_if_every_step_before_them_hangs(tmp_path):
    seconds, reached = 0, set()
    for stage in Plan(tmp_path, rehearsal=False).stages():
        seconds += max(step.limit for step in stage) + 2 * runner.GRACE_SECONDS
        reached |= {step.name for step in stage if seconds < plan.SECONDS}
    assert reached >= {"suite-triton", "suite-cuda", "device-triton", "device-cuda"}
    assert reached >= {"agreement", "time-targets", "time-dense"}
    assert plan.SECONDS + 2 * runner.GRACE_SECONDS < 470


@windows_lacks("sched_getaffinity")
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
        {"section": "targets", "case": entry.case, "contender": entry.contender}
        | figures.get(entry.contender, {"error": "broken"})
        for entry in (*entries.targets("cpu"), *entries.dense("cpu"))
    ]
    results = {"rehearsal": True, "machine": {"GPU": "G"}, "steps": [], "benchmarks": rows}
    page, original = tmp_path / "gpu.md", table.PAGE.read_text("utf-8")
    page.write_text(original, "utf-8")
    with pytest.raises(ValueError, match="rehearsal"):
        table.write_page(results, page)
    assert page.read_text("utf-8") == original

    table.write_page(results | {"rehearsal": False}, page)
    text = page.read_text("utf-8")
    assert "| 1800×128: 2x the compiled loss | 3.00x | met |" in text
    assert "| The same under CUDA graphs | 1.50x | missed |" in text
    assert "| 8192×128, hard: 2x the compiled loss | 3.10x | met |" in text
    assert "| 65,536×128: as fast as the matmul | not measured |" in text
    assert f"| {names.TRITON} | failed |" in text
    assert text.endswith(original.partition("<!-- end of results -->")[2])


@pytest.mark.skipif(not HAS_COMPILER, reason="the CUDA shim needs a compiler")
def test_a_rehearsal_writes_its_results(tmp_path):
    out = tmp_path / "results.json"
    command = [sys.executable, "-m", "tools.gpu_check", "--rehearse", "--only", "memcheck-cuda"]
    subprocess.run([*command, "--out", out], cwd=runner.ROOT, check=True, capture_output=True)
    [step] = json.loads(out.read_text())["steps"]
    assert (step["status"], step["summary"]) == ("passed", "cuda: done")


@pytest.mark.skipif(not shutil.which("c++filt"), reason="needs c++filt")
def test_float64_is_found_in_a_kernel_that_visits_all_pairs():
    def kernel(name, element, instruction):
        return (
            f".entry _ZN1a{len(name)}{name}I{element}EEvv()\n{{\n  {instruction} %a, %b, %c;\n}}\n"
        )

    allowed = kernel("search_pairs", "d", "add.f64") + kernel("prepare_rows", "f", "add.f64")
    assert misplaced_float64(allowed + kernel("search_pairs", "f", "add.f32")) == []
    found = misplaced_float64(allowed + kernel("search_pairs", "f", "add.f64"))
    assert found == ["search_pairs<float>"]
