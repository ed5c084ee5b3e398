"""Installs the committed source as users would, and runs it outside the checkout.

    python tools/check_install.py                    # every case
    python tools/check_install.py wheel+nvcc git     # some of them

A case is "wheel", "sdist", "git" or "checkout". With "+nvcc" the CUDA compiler stays on the PATH,
and with "+zig" no compiler does. "make+zig" runs the README's make commands with no compiler.

Each case gets a new virtual environment, and a wheel gets one for every --torch. Torch is installed
once per release and shared between environments, since it is gigabytes. With --keep, a later run
reuses those installs, and the archives that were built from the same commit.
"""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CASES = [source + nvcc for source in ("wheel", "sdist", "git") for nvcc in ("+nvcc", "")]
CASES += [f"{source}+zig" for source in ("checkout", "sdist", "git", "make")]
COMPILERS = re.compile(r"(.*-)?(nvcc|cc|gcc|c[89]9|cpp|as|ld(\..*)?|clang|(c|g|clang)\+\+)(-\d+)?")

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


def environment_of(work: Path, case: str) -> dict[str, str]:
    """Its PATH is a folder of links to every program but the compilers that the case lacks."""
    hidden = {"PYTHONPATH", "FASTMINE_CUDA"}
    if case.endswith("+nvcc"):
        return {name: value for name, value in os.environ.items() if name not in hidden}
    hidden |= {"CUDACXX", "CUDA_PATH"} | ({"CC", "CXX"} if case.endswith("+zig") else set())
    lacks = COMPILERS.fullmatch if case.endswith("+zig") else "nvcc".__eq__
    programs = Path(tempfile.mkdtemp(dir=work))
    found = (path for folder in reversed(os.get_exec_path()) for path in Path(folder).glob("*"))
    for name, path in {path.name: path for path in found if not lacks(path.name)}.items():
        (programs / name).symlink_to(path)
    kept = {name: value for name, value in os.environ.items() if name not in hidden}
    return kept | {"PATH": str(programs)}


def run(
    *command: str | Path,
    cwd: Path,
    environment: dict[str, str] | None = None,
    succeeds: bool = True,
) -> str:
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


def clone(commit: str, folder: Path) -> Path:
    run("git", "clone", ROOT, folder, cwd=ROOT)
    run("git", "checkout", commit, cwd=folder)
    return folder


def requirement(work: Path, case: str, commit: str, home: Path, environment: dict[str, str]) -> str:
    """What `pip install` is given, built first if it is an archive."""
    source = case.partition("+")[0]
    if source == "git":
        return f"git+{ROOT.as_uri()}@{commit}"
    if source == "checkout":
        return str(clone(commit, home / "checkout"))
    output = work / commit / case
    if not list(output.glob("fastmine-*")):
        build = [sys.executable, "-m", "build", f"--{source}", "--outdir", output]
        run(*build, clone(commit, home / "checkout"), cwd=work, environment=environment)
    return str(next(output.glob("fastmine-*")))


def check(work: Path, case: str, release: str, commit: str) -> None:
    torch, environment = torch_folder(work, release), environment_of(work, case)
    with tempfile.TemporaryDirectory(dir=work) as name:
        home = Path(name)
        run_there = functools.partial(run, cwd=home, environment=environment)
        target = requirement(work, case, commit, home, environment)
        venv.create(home, with_pip=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": name}))
        (packages / "torch.pth").write_text(f"{torch}\n")
        python = home / "bin" / "python"
        printed = run_there(python, "-m", "pip", "install", "--verbose", "--no-cache-dir", target)
        if ("ziglang" in printed) != case.endswith("+zig"):
            sys.exit(f"{printed}\nthat build must fetch Zig if it has no compiler, and only then")
        run_there(python, "-c", PROBE, release, case)
        example = shutil.copy(ROOT / "examples" / "plain_loop.py", home)
        result = run_there(python, example).splitlines()[-1]
        for extra, (program, *arguments) in MISSING_EXTRAS.items():
            message = run_there(home / "bin" / program, *arguments, succeeds=False)
            if f'pip install ".[{extra}]"' not in message:
                sys.exit(f"{message}\nthat does not say how to install the '{extra}' extra")
    print(f"ok: {case} on torch {release}; {result}", flush=True)


def check_make(work: Path, case: str, commit: str) -> None:
    with tempfile.TemporaryDirectory(dir=work) as name:
        checkout, environment = clone(commit, Path(name)), environment_of(work, case)
        for target in ("demo", "test"):
            printed = run("make", target, cwd=checkout, environment=environment)
            print(f"ok: {case}, make {target}; {printed.splitlines()[-1]}", flush=True)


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
            if case.startswith("make"):
                check_make(work, case, commit)
                continue
            for release in options.torch if case.startswith("wheel") else options.torch[:1]:
                check(work, case, release, commit)


if __name__ == "__main__":
    main()
