"""TensorBoard's log, whose failures name the folder as those of the run's other files do."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


@contextmanager
def scalar_log(folder: Path, first_step: int) -> Iterator[Callable[[str, float, int], None]]:
    """Gives a function that records a name, a value and a step."""

    def record(name: str, value: float, step: int) -> None:
        with _failure_named(folder):
            writer.add_scalar(name, value, step)

    with _no_traceback_from_threads():
        with _failure_named(folder):
            # Purging hides what a killed run logged after its last checkpoint.
            writer = SummaryWriter(folder, purge_step=first_step)
        try:
            yield record
        finally:
            with _failure_named(folder):
                writer.close()


@contextmanager
def _failure_named(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Could not write in {folder}: {error.strerror}. "
            "--resume continues from the last checkpoint"
        ) from error


@contextmanager
def _no_traceback_from_threads() -> Iterator[None]:
    """TensorBoard writes on a thread, and raises that thread's error again on the caller's."""
    usual = threading.excepthook

    def unless_writing(failure: threading.ExceptHookArgs) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard"):
            usual(failure)

    threading.excepthook = unless_writing
    try:
        yield
    finally:
        threading.excepthook = usual
