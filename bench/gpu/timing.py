"""Times a step on a device, launched normally or replayed as a CUDA graph."""

import statistics
import time
from collections.abc import Callable

import torch

Step = Callable[[], object]
_ROUNDS = 5
_ROUND_SECONDS = 0.03


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def microseconds(step: Step, device: str) -> float:
    """The median time of a step among others back to back, so the host or the GPU may bound it."""

    def seconds(steps: int) -> float:
        wait(device)
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait(device)
        return (time.perf_counter() - start) / steps

    once = seconds(1)
    if once > 10 * _ROUND_SECONDS:
        return 1e6 * once
    steps = max(1, round(_ROUND_SECONDS / once))
    return 1e6 * statistics.median(seconds(steps) for _ in range(_ROUNDS))


def peak_megabytes(step: Step) -> float:
    """The most that a step holds beyond what was there before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def capture(step: Step) -> tuple[Step, object]:
    """A function that replays the step as a CUDA graph, and the outputs that it rewrites."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = step()
    return graph.replay, outputs
