"""pytorch-metric-learning with fused `losses` and `miners`. Its other modules pass through.

These cases add to those in docs/migration.md.

- `TripletMarginLoss` after `MultiSimilarityMiner` runs on the kernel alone if the miner keeps every
  triplet with a cost: margin ≤ epsilon in one distance, or 2·margin ≤ epsilon with the default
  distances and no zero row. `swap`, `smooth_loss` and a reducer that counts zeros need strips.
- `triplets_per_anchor`, and `efficient=True` in the distributed wrappers, work on listed indices.
- `ThresholdReducer` is fused with any `low`. It is fused with `high` in a `TripletMarginLoss`
  without `swap` that has no miner or a `TripletMarginMiner`. A positive `low` or any `high` is not
  fused with `smooth_loss`, `triplets_per_anchor`, a softmax loss or its own `collect_stats`.
- A softmax loss stays fused with a learnt temperature, scale, `alpha`, `beta`, `base` or `gamma`,
  and a classifier with `cross_entropy = CrossEntropyLoss(reduction="none", label_smoothing=...)`.
- The library's code runs for a circle loss's margin that is a tensor, a number out of the kernel's
  range, any other `cross_entropy`, a label of −100 or NaN, a forward hook on the distance or
  reducer, and under `torch.func`.
- The classifiers keep the library's D×C `W`, so checkpoints load either way. Each step copies it,
  which fastmine's own classes avoid. As in the library, it moves to the embeddings' device.
- A miner's result is pickled as a plain tuple. Importing this package adds `tuple` to the safe
  globals of `torch.load`; for any other reader, save `tuple(result)`.
- Up to 25 rows, `TripletMarginMiner` lists with the library's own rounding, so that ties among
  evenly spaced points fall as they do there.
"""

import importlib
import importlib.util
from typing import Any

from ...extras import require

_original = require("pytorch_metric_learning", "pml")

from . import losses, miners  # noqa: E402

__all__ = ["losses", "miners"]


def __getattr__(name: str) -> Any:
    module = f"{_original.__name__}.{name}"
    if not hasattr(_original, name) and importlib.util.find_spec(module):
        importlib.import_module(module)
    return getattr(_original, name)
