"""The `progress` argument of the long searches."""

import contextlib
from collections.abc import Iterator

from .backends.protocol import Progress
from .extras import require


@contextlib.contextmanager
def reporting(progress: bool | Progress, title: str) -> Iterator[Progress | None]:
    """Yields what a back end should call: nothing, a progress bar, or the user's function."""
    if progress is False:
        yield None
    elif progress is True:
        layout = "{l_bar}{bar}| {elapsed}<{remaining}"
        with require("tqdm.auto", "train").tqdm(total=100, desc=title, bar_format=layout) as bar:
            yield lambda share: bar.update(int(100 * share) - bar.n)
            bar.update(100 - bar.n)
    elif callable(progress):
        yield progress
        progress(1.0)
    else:
        raise TypeError(f"progress must be True, False or a function, not {progress!r}")
