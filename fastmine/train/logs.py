"""The run's TensorBoard log: one record a step.

Torch's writer hands every single number to a thread, which a small network's step feels.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter


@contextmanager
def scalar_log(folder: Path, first_step: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yields a function that records a step's numbers."""
    folder.mkdir(exist_ok=True)
    # TensorBoard reads the files in the order of their names.
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    with (folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}").open("xb") as file:
        records = RecordWriter(file)

        def write(**fields: Any) -> None:
            records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        def record(step: int, values: dict[str, float]) -> None:
            scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
            write(step=step, summary={"value": scalars})

        write(file_version="brain.Event:2")
        # This hides what a killed run logged after its last checkpoint.
        write(step=first_step, session_log=SessionLog(status=SessionLog.START))
        yield record
