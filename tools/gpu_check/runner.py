"""Runs each step in processes of its own, so that a crash or a hang costs only that step."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 3
_KEPT_CHARACTERS = 20_000


class Step(NamedTuple):
    name: str
    commands: list[list[str]]  # run in turn until one fails
    limit: float  # seconds for them all
    environment: tuple[tuple[str, str], ...] = ()


def _stop(process: subprocess.Popen[bytes]) -> None:
    # An interrupt first, on which pytest still reports what it has run.
    for request in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, request)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)


def _status(step: Step, command: list[str], log: Path, deadline: float) -> str:
    with log.open("ab") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | dict(step.environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            output.write(f"{error}\n".encode())
            return "failed"
    try:
        return "failed" if process.wait(deadline - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        if process.returncode is None:
            _stop(process)


def run(step: Step, folder: Path) -> dict[str, Any]:
    """The step's record for the results file."""
    start, log = time.monotonic(), folder / f"{step.name}.log"
    log.write_bytes(b"")
    status = "not run"
    for command in step.commands if step.limit > 0 else ():
        if (status := _status(step, command, log, start + step.limit)) != "passed":
            break
    output = log.read_text(errors="replace")
    last_line = output.strip().rpartition("\n")[2]
    return {
        "name": step.name,
        "status": status,
        "seconds": round(time.monotonic() - start, 1),
        "summary": last_line.strip("= ").replace("|", "/")[:120],
        "failures": [line[:200] for line in re.findall(r"^FAILED (.*)", output, re.MULTILINE)],
        "output": output[-_KEPT_CHARACTERS:],
    }


def run_stages(stages: list[list[Step]], seconds: float, folder: Path) -> Iterator[dict[str, Any]]:
    """Each step's record as it ends. If the time runs out, the last stages go without."""
    deadline = time.monotonic() + seconds
    for stage in filter(None, stages):
        left = deadline - time.monotonic()
        steps = [step._replace(limit=min(step.limit, left)) for step in stage]
        with ThreadPoolExecutor(len(steps)) as pool:
            for done in as_completed([pool.submit(run, step, folder) for step in steps]):
                yield done.result()
