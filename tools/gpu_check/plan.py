"""The steps of the check. Those of one stage run side by side; a timing has a stage to itself."""

import importlib.util
import os
import sys
from pathlib import Path

import pybind11

from .runner import ROOT, Step

Stage = list[Step]
BACKENDS = ("cuda", "triton")
_CHECK_SECONDS = 170
# Step name, the sections of bench.gpu in it, and seconds. Each process takes a few to start.
_TIMINGS = (
    ("hard", ["hard"], 42),
    ("crossover", ["crossover", "large"], 30),
    ("rules", ["rules"], 42),
    ("others", ["scores", "neighbours", "norms"], 40),
    ("libraries", ["libraries"], 35),
)


class Plan:
    """In a rehearsal CUDA runs on the shim, Triton on its interpreter, and no compute-sanitizer."""

    def __init__(self, scratch: Path, rehearsal: bool) -> None:
        self.scratch, self.rehearsal = scratch, rehearsal
        self.device = "cpu" if rehearsal else "cuda"

    def stages(self) -> list[Stage]:
        checks = [
            self._module("present", ["tools.gpu_check.workload", "present"], _CHECK_SECONDS),
            *(self._suite(backend) for backend in BACKENDS),
            *(self._device_tests(backend) for backend in BACKENDS),
            *(self._sanitizer(tool, "cuda") for tool in ("racecheck", "initcheck", "synccheck")),
            *(self._sanitizer("memcheck", backend) for backend in BACKENDS),
            *(self._benchmark("warm", *timing[:2], _CHECK_SECONDS) for timing in _TIMINGS[:-1]),
        ]
        timings = [self._benchmark("time", *timing) for timing in _TIMINGS]
        if self.rehearsal:  # simulation is slow, and a machine without a GPU is often small
            return [[s._replace(limit=10 * s.limit)] for s in (self._build(), *checks, *timings)]
        return [[self._build()], checks, *([step] for step in timings)]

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
        return self._step(name, [self._python([*arguments, "--device", self.device])], limit)

    def _build(self) -> Step:
        folder = str(self.scratch / "build")
        configure = ["cmake", "-S", str(ROOT), "-B", folder, "-G", "Ninja"]
        configure += [f"-DPython_EXECUTABLE={sys.executable}"]
        configure += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
        build = ["ninja", "-C", folder, "-k", "0"]
        if self.rehearsal:  # which leaves the installed modules alone
            configure.append(f"-DFASTMINE_OUTPUT={folder}/modules")
            build.append("cuda_kernels")
        return self._step("build", [configure, build], 70)

    def _pytest(self, name: str, arguments: list[str], workers: int) -> Step:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command += ["--continue-on-collection-errors", *arguments]
        if self.rehearsal:
            command += ["-p", "python_tests.gpu.shim.plugin"]
        if importlib.util.find_spec("xdist"):
            command += ["-p", "tools.gpu_check.fresh_worker", f"-n{workers}", "--dist=worksteal"]
        return self._step(name, [command], _CHECK_SECONDS)

    def _suite(self, backend: str) -> Step:
        # The first three need libraries that a GPU machine may lack; the last has its own step.
        left_out = ["train", "compat", "importance/test_siamese_study.py"]
        left_out += ["gpu/test_cuda_sanitizers.py", "gpu/test_device.py"]
        arguments = ["python_tests", *(f"--ignore=python_tests/{path}" for path in left_out)]
        # Triton's time goes into compiling, on the CPU.
        workers = max(1, len(os.sched_getaffinity(0)) // (2 if backend == "triton" else 8))
        return self._pytest(f"suite-{backend}", [*arguments, "-k", backend], min(workers, 8))

    def _device_tests(self, backend: str) -> Step:
        arguments = ["python_tests/gpu/test_device.py", "-k", backend]
        return self._pytest(f"device-{backend}", arguments, 2 if backend == "triton" else 1)

    def _sanitizer(self, tool: str, backend: str) -> Step:
        command = self._python(["tools.gpu_check.workload", backend, "--device", self.device])
        if not self.rehearsal:
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *command]
        # Within one of the allocator's large blocks, an overrun would go unseen.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return self._step(f"{tool}-{backend}", [command], _CHECK_SECONDS, **uncached)

    def _benchmark(self, purpose: str, name: str, sections: list[str], limit: float) -> Step:
        name = f"{purpose}-{name}"
        arguments = ["bench.gpu", *sections, "--out", str(self.scratch / f"{name}.jsonl")]
        return self._module(name, arguments + ["--warm"] * (purpose == "warm"), limit)
