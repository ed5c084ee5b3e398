"""Prints the device, whether each back end gives the right results, and how fast the losses are."""

import argparse
import sys
import time
from collections.abc import Iterator

import torch

from ..backends.protocol import Job
from ..console import print_in_utf8
from ..ops.dispatch import refusal
from . import agreement, peers
from .machine import describe
from .timing import microseconds

_GPU_BACKENDS = ("cuda", "triton", "chunked")
_COLUMN = "{:>16}"
_WIDTH, _PER_LABEL = 128, 40


def report_agreement(name: str, device: torch.device) -> bool | None:
    """Whether the back end is right, or None if it cannot run."""
    primitive = "softmax_sums" if name == "chunked" else "classifier_scores"
    if (cause := refusal(name, Job(primitive, device, by_name=True))) is not None:
        print(f"\nThe {name} back end cannot run: {cause}")
        return None
    print(f"\nThe {name} back end, against the {agreement.oracle_of(name)} back end:")
    right = True
    for title, fault in agreement.verdicts(name, device):
        print(f"  {title:28}{'agrees' if fault is None else f'FAILED: {fault}'}", flush=True)
        right &= fault is None
    return right


def _times(rule: str, rows: int, device: torch.device, backends: list[str]) -> Iterator[str]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, _WIDTH, generator=generator).to(device).requires_grad_()
    labels = (torch.randperm(rows, generator=generator) // _PER_LABEL).to(device)

    def time_of(loss: peers.Loss) -> str:
        def step() -> object:
            return torch.autograd.grad(loss(x, labels), x)

        step()  # compiles
        return f"{microseconds(step, device) / 1e3:.3f}"

    for name in backends:
        yield time_of(peers.fastmine_loss(rule, name)) if name != "cuda" or rule == "hard" else "–"
    plain = peers.by_hand(rule, labels)
    yield time_of(plain)
    try:
        yield time_of(peers.compiled(plain))
    except Exception:  # it needs a C++ compiler, and Triton on a GPU, and raises many types
        yield "cannot compile"


def report_times(device: torch.device, backends: list[str], rows: int, deadline: float) -> None:
    print(
        f"\nMilliseconds forward and backward, {rows}×{_WIDTH} float32, {_PER_LABEL} rows a label:"
    )
    titles = [*(f"fastmine {name}" for name in backends), "plain torch", "compiled torch"]
    print(" " * 14 + "".join(map(_COLUMN.format, titles)))
    for rule in ("hard", "contrastive", "semihard"):
        print(f"  {rule:12}", end="")
        if rule != "hard" and time.monotonic() > deadline:
            print(
                "  left out for lack of time; compiled kernels are kept, so a second run has more"
            )
            continue
        for cell in _times(rule, rows, device, backends):
            print(_COLUMN.format(cell), end="", flush=True)
        print()


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(str(error).partition("\n")[0]) from None


def main(arguments: list[str] | None = None) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m fastmine.check", description=__doc__)
    default = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser.add_argument("--device", type=_device, default=str(default), help="such as cuda:1")
    parser.add_argument("--rows", type=int, default=1800, help="of the timed batch; 0 for no times")
    parser.add_argument(
        "--require",
        nargs="+",
        default=[],
        choices=_GPU_BACKENDS,
        help="fail if these back ends cannot run",
    )
    options = parser.parse_args(arguments)
    if options.rows and options.rows <= _PER_LABEL:
        parser.error(f"--rows is {options.rows}, but two labels take more than {_PER_LABEL} rows")
    device, cpu = options.device, torch.device("cpu")

    print(", ".join(f"{key} {value}" for key, value in describe(device).items()))
    right = {"cpu": report_agreement("cpu", cpu)}
    right |= {name: report_agreement(name, device) for name in _GPU_BACKENDS}
    if options.rows:
        # On the CPU, a GPU back end can only be a simulation.
        on_gpu = [name for name in ("cuda", "triton") if right[name] and device != cpu]
        report_times(device, on_gpu or ["cpu"], options.rows, start + 45)

    failed = [n for n, ok in right.items() if ok is False or (ok is None and n in options.require)]
    print(f"\nFAILED {', '.join(failed)}" if failed else "\nEvery back end that can run is right.")
    return int(bool(failed))


if __name__ == "__main__":
    print_in_utf8()
    sys.exit(main())
