"""How good an embedding is: figures for retrieval and for verification, in bounded memory."""

from .judgements import ranking
from .matches import retrieval
from .open_set import identification
from .thresholds import verification

__all__ = ["identification", "ranking", "retrieval", "verification"]
