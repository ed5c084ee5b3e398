"""The numbers by which the compiled kernels know the options; see csrc/common/row_math.h."""

import torch

STORAGES = {torch.float64: 0, torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
METRICS = {"squared": 0, "euclidean": 1, "dot": 2}
REDUCTIONS = {"mean": 0, "mean_active": 1, "sum": 2, "none": 3}
