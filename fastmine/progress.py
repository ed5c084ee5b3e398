"""The `progress` argument of the long searches."""

import contextlib
from collections.abc import Iterator

from .backends.protocol import Progress
from .extras import require

_SILENT = contextlib.nullcontext()


def reporting(
    progress: bool | Progress, title: str
) -> contextlib.AbstractContextManager[Progress | None]:
    """Gives what a back end should call: nothing, a progress bar, or the user's function."""
    if progress is False:
        return _SILENT
    if progress is True:
        return _bar(title)
    if callable(progress):
        return _to_the_end(progress)
    raise TypeError(f"progress must be True, False or a function, not {progress!r}")


@contextlib.contextmanager
def _bar(title: str) -> Iterator[Progress]:
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with require("tqdm.auto", "train").tqdm(total=100, desc=title, bar_format=layout) as bar:
        yield lambda share: bar.update(int(100 * share) - bar.n)
        bar.update(100 - bar.n)


@contextlib.contextmanager
def _to_the_end(progress: Progress) -> Iterator[Progress]:
    yield progress
    progress(1.0)
