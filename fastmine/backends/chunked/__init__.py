"""The chunked back end: the vendor's product makes the matrix a stripe at a time.

It is plain torch, so it serves every device, and it reads no value on the host.
"""

from ..protocol import Job
from .softmax import softmax_sums as softmax_sums

CHECKS_VALUES = False


def refusal(job: Job | None) -> None:
    return None
