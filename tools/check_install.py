"""Installs the committed source as users would, and runs it outside the checkout.

    python tools/check_install.py                    # every case: six builds
    python tools/check_install.py wheel+nvcc git     # some of them

A case is "wheel", "sdist" or "git", with "+nvcc" to leave the CUDA compiler on the PATH. Each gets
a new virtual environment, and a wheel gets one for every --torch. Torch is installed once per
release and shared between environments, since it is gigabytes. With --keep, a later run reuses
those installs, and the archives that were built from the same commit.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CASES = [source + nvcc for source in ("wheel", "sdist", "git") for nvcc in ("+nvcc", "")]

# Run by the new environment, with the torch release and the case as its arguments.
PROBE = """
import importlib, importlib.util, pathlib, sys
import torch, fastmine

release, case = sys.argv[1:]
package = pathlib.Path(fastmine.__file__).parent
assert package.is_relative_to(sys.prefix), f"fastmine came from {package}"
assert torch.__version__.split("+")[0] == release, f"torch is {torch.__version__}"
assert (package / "py.typed").exists(), "py.typed is missing"
has_cuda = importlib.util.find_spec("fastmine._native.cuda") is not None
assert has_cuda == case.endswith("+nvcc"), f"the CUDA module is built: {has_cuda}"
if has_cuda:
    importlib.import_module("fastmine._native.cuda")

rows, labels = torch.randn(90, 24, requires_grad=True), torch.arange(90) % 9
for mining in ("hard", "semihard", "window", "all"):
    results = []
    for backend in ("cpu", "reference"):
        loss = fastmine.triplet_loss(rows, labels, mining=mining, backend=backend)
        results.append((loss, torch.autograd.grad(loss, rows)))
    torch.testing.assert_close(*results)
"""
MISSING_EXTRAS = {
    "pml": ["python", "-c", "import fastmine.compat.pml"],
    "sentence-transformers": ["python", "-c", "import fastmine.compat.sentence_transformers"],
    "train": ["fastmine", "train"],
}


def run(*command: str | Path, cwd: Path, nvcc: bool = True, succeeds: bool = True) -> str:
    hidden = {"PYTHONPATH", "FASTMINE_CUDA"} | (set() if nvcc else {"CUDACXX", "CUDA_PATH"})
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    if not nvcc:
        folders = [path for path in os.get_exec_path() if not shutil.which("nvcc", path=path)]
        environment["PATH"] = os.pathsep.join(folders)
    done = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if (done.returncode == 0) != succeeds:
        sys.exit(
            f"{done.stdout}\nexit status {done.returncode} from: {' '.join(map(str, command))}"
        )
    return done.stdout


def torch_folder(work: Path, release: str) -> Path:
    folder = work / f"torch-{release}"
    if not (folder / "complete").exists():
        pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--no-compile"]
        run(*pip, "--target", folder, f"torch=={release}", "numpy", cwd=work)
        (folder / "complete").touch()
    return folder


def requirement(work: Path, case: str, commit: str) -> str:
    """What `pip install` is given, built first if it is an archive."""
    source = case.removesuffix("+nvcc")
    if source == "git":
        return f"git+{ROOT.as_uri()}@{commit}"
    output = work / commit / case
    if not list(output.glob("fastmine-*")):
        with tempfile.TemporaryDirectory(dir=work) as clone:
            run("git", "clone", ROOT, clone, cwd=work)
            run("git", "checkout", commit, cwd=Path(clone))
            build = [sys.executable, "-m", "build", f"--{source}", "--outdir", output, clone]
            run(*build, cwd=work, nvcc=case != source)
    return str(next(output.glob("fastmine-*")))


def check(work: Path, case: str, release: str, commit: str) -> None:
    target, torch = requirement(work, case, commit), torch_folder(work, release)
    with tempfile.TemporaryDirectory(dir=work) as name:
        home = Path(name)
        venv.create(home, with_pip=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": name}))
        (packages / "torch.pth").write_text(f"{torch}\n")
        python = home / "bin" / "python"
        install = [python, "-m", "pip", "install", "--no-cache-dir", target]
        run(*install, cwd=home, nvcc=case.endswith("+nvcc"))
        run(python, "-c", PROBE, release, case, cwd=home)
        example = shutil.copy(ROOT / "examples" / "plain_loop.py", home)
        result = run(python, example, cwd=home).splitlines()[-1]
        for extra, (program, *arguments) in MISSING_EXTRAS.items():
            message = run(home / "bin" / program, *arguments, cwd=home, succeeds=False)
            if f'pip install ".[{extra}]"' not in message:
                sys.exit(f"{message}\nthat does not say how to install the '{extra}' extra")
    print(f"ok: {case} on torch {release}; {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    parser.add_argument("--torch", nargs="+", default=["2.13.0", "2.14.1"], metavar="RELEASE")
    parser.add_argument("--commit", default="HEAD")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    for case in options.cases:
        if case not in CASES:
            parser.error(f"there is no case {case!r}; choose from {', '.join(CASES)}")
        if case.endswith("+nvcc") and not shutil.which("nvcc"):
            parser.error(f"{case} needs nvcc on the PATH")
    commit = run("git", "rev-parse", options.commit, cwd=ROOT).strip()
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.keep or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        for case in options.cases:
            for release in options.torch if case.startswith("wheel") else options.torch[:1]:
                check(work, case, release, commit)


if __name__ == "__main__":
    main()
