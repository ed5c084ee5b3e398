"""The steps of the check, the most important first.

Those of one stage run side by side; a timing has a stage to itself.
"""

import importlib.util
import os
import sys
from pathlib import Path

import pybind11

from .runner import ROOT, Step

Stage = list[Step]
SECONDS = 450  # for the whole run. The limits below add up to more, but few steps will need theirs
_BUILD_SECONDS, _TEST_SECONDS, _SANITIZER_SECONDS, _TIMING_SECONDS = 120, 180, 100, 50
_HANG_SECONDS = 90  # for one test
# Each step's sections of bench.gpu. A process takes a few seconds to start.
_TIMINGS = {
    "targets": ["targets"],
    "dense": ["dense"],
    "softmax": ["softmax"],
    "crossover": ["crossover"],
    "softmax-large": ["softmax_large"],
    "rules": ["rules"],
    "hard": ["hard"],
    "large": ["large"],
    "others": ["scores", "neighbours", "norms"],
    "libraries": ["libraries"],
}
_WARMED_LATER = "rules", "softmax", "softmax-large", "hard", "others"
_IMPORTANCE = "python_tests/importance"
# These need libraries that a GPU machine may lack, or use no GPU.
_LEFT_OUT = (
    "app",
    "distributed",
    "compat",
    "importance/test_siamese_study.py",
    "gpu/test_cuda_sanitizers.py",
    "gpu/test_first_use.py",
)
_DEVICE_TESTS = "python_tests/gpu/test_device.py"


def pytest_options(share: int, hang_seconds: float = _HANG_SECONDS) -> list[str]:
    options = ["-q", "--tb=short", "-rE", "--continue-on-collection-errors"]
    options += ["-p", "no:cacheprovider", "-p", "tools.gpu_check.plugin"]
    if importlib.util.find_spec("xdist"):
        workers = max(1, min(len(os.sched_getaffinity(0)), 16) * share // 16)
        options += [f"-n{workers}", "--dist=worksteal"]
        # A worker that waits for a hung kernel ignores interrupts, so it is ended and replaced.
        options += [f"-ofaulthandler_timeout={hang_seconds}", "-ofaulthandler_exit_on_timeout=1"]
    return options


class Plan:
    """In a rehearsal CUDA runs on the shim, Triton on its interpreter, and no compute-sanitizer."""

    def __init__(self, scratch: Path, rehearsal: bool) -> None:
        self.scratch, self.rehearsal = scratch, rehearsal
        self.device = "cpu" if rehearsal else "cuda"

    def stages(self) -> list[Stage]:
        check = ["fastmine.check", "--require", "cuda", "triton", "chunked", "--rows"]
        # Triton's time goes into compiling, on the CPU. The shares are sixteenths of the cores.
        tests = [
            self._module("agreement", [*check, "0"], _TEST_SECONDS),
            self._pytest("suite", "triton", 6, "python_tests", _DEVICE_TESTS, _IMPORTANCE),
            self._pytest("importance", "triton", 3, _IMPORTANCE),
            self._pytest("device", "triton", 2, _DEVICE_TESTS),
            self._pytest("device", "chunked", 2, _DEVICE_TESTS),
            self._pytest("suite", "chunked-gpu", 2, "python_tests/test_softmax_losses.py"),
            self._pytest("suite", "cuda", 2, "python_tests", _DEVICE_TESTS),
            self._pytest("device", "cuda", 1, _DEVICE_TESTS),
            *(self._benchmark("warm", name, _TEST_SECONDS) for name in ("targets", "dense")),
        ]
        # Their slow kernels would hold up the tests, which take turns on the GPU with them.
        sanitizers = [
            *(self._sanitizer("memcheck", backend) for backend in ("triton", "cuda")),
            *(self._sanitizer(tool, "cuda") for tool in ("racecheck", "initcheck", "synccheck")),
            *(self._benchmark("warm", name, _SANITIZER_SECONDS) for name in _WARMED_LATER),
        ]
        targets, dense, *timings = ([self._benchmark("time", n, _TIMING_SECONDS)] for n in _TIMINGS)
        as_a_user = self._module(
            "time-check", [*check, "50" if self.rehearsal else "1800"], _SANITIZER_SECONDS
        )
        stages = [[self._build()], tests, targets, dense, sanitizers, *timings, [as_a_user]]
        # A machine without a GPU is often small.
        return [[step] for stage in stages for step in stage] if self.rehearsal else stages

    def _step(self, name: str, commands: list[list[str]], limit: float, **variables: str) -> Step:
        # cmake and ninja may be this Python's, without its folder being on the PATH.
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        variables["TRITON_INTERPRET"] = str(int(self.rehearsal))
        # The steps of a stage share the cores.
        variables |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return Step(name, commands, limit, tuple(variables.items()))

    def _python(self, arguments: list[str]) -> list[str]:
        shim = ["python_tests.gpu.shim"] if self.rehearsal else []
        return [sys.executable, "-m", *shim, *arguments]

    def _module(self, name: str, arguments: list[str], limit: float) -> Step:
        command = self._python([*arguments, "--device", self.device])
        # A back end that fails its check on first use must not be timed with the CPU in its place.
        return self._step(name, [command], limit, PYTHONWARNINGS="error:fastmine's")

    def _build(self) -> Step:
        folder = str(self.scratch / "build")
        configure = ["cmake", "-S", str(ROOT), "-B", folder, "-G", "Ninja"]
        configure += [f"-DPython_EXECUTABLE={sys.executable}"]
        configure += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
        build = ["ninja", "-C", folder, "-k", "0"]
        if self.rehearsal:  # which leaves the installed modules alone
            configure.append(f"-DFASTMINE_OUTPUT={folder}/modules")
            build.append("cuda_kernels")
        return self._step("build", [configure, build], _BUILD_SECONDS)

    def _pytest(self, name: str, backend: str, share: int, path: str, *elsewhere: str) -> Step:
        ignored = *elsewhere, *(f"python_tests/{part}" for part in _LEFT_OUT)
        command = [sys.executable, "-m", "pytest", path, "-k", backend, *pytest_options(share)]
        command += [f"--ignore={part}" for part in ignored]
        if self.rehearsal:
            command += ["-p", "python_tests.gpu.shim.plugin"]
        return self._step(f"{name}-{backend}", [command], _TEST_SECONDS)

    def _sanitizer(self, tool: str, backend: str) -> Step:
        command = self._python(["tools.gpu_check.workload", backend, "--device", self.device])
        if not self.rehearsal:
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *command]
        # Within one of the allocator's large blocks, an overrun would go unseen.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return self._step(f"{tool}-{backend}", [command], _SANITIZER_SECONDS, **uncached)

    def _benchmark(self, purpose: str, name: str, limit: float) -> Step:
        sections, name = _TIMINGS[name], f"{purpose}-{name}"
        arguments = ["bench.gpu", *sections, "--out", str(self.scratch / f"{name}.jsonl")]
        return self._module(name, arguments + ["--warm"] * (purpose == "warm"), limit)
