"""Importance-sampled training, after Katharopoulos and Fleuret (ICML 2018)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from ..arguments.values import check_count, check_number
from ..backends.protocol import working_type
from .classifier import classifier_scores
from .model_inputs import batch_statistics_layers, check_model, count_rows, run_model, take_rows
from .nested import map_leaves
from .replay import running_statistics_kept

# No score counts for less than this share of the mean. With dropout, a sample that scores 0 may
# still have a gradient in the step itself, and never drawing it would be a bias.
_SCORE_FLOOR = 1e-3


class ImportanceSampler:
    """Draws each batch by importance when that is worth its cost, and uniformly otherwise.

    `sampler.loss()` draws a batch and returns its weighted mean loss, whose gradient is on average
    that of the mean loss over all the data. While the switch is on, it scores `presample` uniform
    rows without a graph, draws the batch from them in proportion to their scores gᵢ (Σg = 1), and
    weights each by 1/(presample·gᵢ). The switch is on while the moving average of τ = √(n·Σgᵢ²)
    is above `threshold`.

    Unlike in the paper, no score counts for less than a thousandth of the mean, so every sample can
    be drawn, and batch statistics are refused. `state_dict()` saves τ and the batches drawn.

    Args:
        model: maps rows of `inputs` to outputs, which may be nested.
        inputs: all the data, in any form that `cached_backward` takes.
        targets: a target for each row, indexed in the same way.
        loss_fn: maps (outputs, targets) to one loss per sample. A sample's score is the length of
            its gradient at the outputs. None is cross-entropy on the outputs, or on their "logits".
        batch_size: rows back-propagated in a step.
        presample: rows scored in a step; 3·batch_size by default.
        threshold: by default (presample + 3·batch_size) / (3·batch_size), the step's extra cost.
            `math.inf` keeps every step uniform.
        momentum: of τ's moving average, which starts at 0.
        generator: a CPU generator for the draws.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        targets: Any,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        *,
        batch_size: int,
        presample: int | None = None,
        threshold: float | None = None,
        momentum: float = 0.9,
        generator: Generator | None = None,
    ) -> None:
        check_model(model)
        self._count = count_rows(inputs)
        if (found := count_rows(targets, "targets")) != self._count:
            raise ValueError(f"targets has {found} rows but inputs has {self._count}")
        self.batch_size = check_count("batch_size", batch_size)
        presample = 3 * batch_size if presample is None else presample
        self.presample = check_count("presample", presample, self.batch_size)
        if threshold is None:
            threshold = 1 + self.presample / (3 * self.batch_size)
        self.threshold = (
            threshold if threshold == math.inf else check_number("threshold", threshold)
        )
        self.momentum = check_number("momentum", momentum)
        if self.momentum >= 1:
            raise ValueError(f"momentum must be below 1, not {momentum}")
        self._model, self._inputs, self._targets = model, inputs, targets
        self._loss_fn, self._generator = loss_fn, generator
        self.tau = 0.0
        self._batches: list[Tensor] = []
        self._switched_on: list[bool] = []

    @property
    def active(self) -> bool:
        """Whether the next batch will be drawn by importance."""
        return self.tau > self.threshold

    @property
    def indices(self) -> Tensor:
        """steps×batch_size: the rows of every batch so far."""
        empty = torch.empty(0, self.batch_size, dtype=torch.int64)
        return torch.stack(self._batches) if self._batches else empty

    @property
    def by_importance(self) -> Tensor:
        """For each step so far, whether its batch was drawn by importance."""
        return torch.tensor(self._switched_on, dtype=torch.bool)

    def loss(self) -> Tensor:
        """Draws the next batch, runs the model on it, and returns the loss to back-propagate."""
        if self.threshold < math.inf and (layers := batch_statistics_layers(self._model)):
            raise ValueError(
                f"layer {layers[0]!r} takes batch statistics, which a draw by importance would "
                "bias. Use GroupNorm or LayerNorm, or put that layer in eval mode"
            )
        active = self.active
        rows, weights = self._resample() if active else (self._uniform(self.batch_size), None)
        outputs, targets = self._forward(rows)
        losses = self._losses(outputs, targets, len(rows))
        if weights is None:
            self._observe(self._scores(outputs, targets, len(rows)))
        else:
            losses = losses * weights.to(losses.device, working_type(losses))
        self._batches.append(rows)
        self._switched_on.append(active)
        return losses.mean()

    def state_dict(self) -> dict[str, Any]:
        return {"tau": self.tau, "indices": self.indices, "by_importance": self.by_importance}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tau, self._batches = state["tau"], list(state["indices"].cpu())
        self._switched_on = state["by_importance"].tolist()

    def _uniform(self, count: int) -> Tensor:
        return torch.randint(self._count, (count,), generator=self._generator)

    def _resample(self) -> tuple[Tensor, Tensor]:
        rows = self._uniform(self.presample)
        with torch.no_grad(), running_statistics_kept(self._model):
            outputs, targets = self._forward(rows)
        torch.clear_autocast_cache()  # it may hold weights that were cast without a graph
        chances = self._observe(self._scores(outputs, targets, len(rows)))
        chances = F.normalize(chances.clamp_min(_SCORE_FLOOR / len(rows)), p=1, dim=0)
        picks = torch.multinomial(chances, self.batch_size, True, generator=self._generator)
        return rows[picks], 1 / (len(rows) * chances[picks])

    def _observe(self, scores: Tensor) -> Tensor:
        """Moves τ, and returns the scores' shares; equal ones if the scores say nothing."""
        scores = scores.cpu().double()
        if not 0 < float(scores.sum()) < math.inf:
            scores = torch.ones_like(scores)
        shares = scores / scores.sum()
        tau = math.sqrt(len(shares)) * float(shares.norm())
        self.tau = self.momentum * self.tau + (1 - self.momentum) * tau
        return shares

    def _forward(self, rows: Tensor) -> tuple[Any, Any]:
        outputs = run_model(self._model, take_rows(self._inputs, rows))
        targets = take_rows(self._targets, rows)
        if self._loss_fn is not None:
            return outputs, targets
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        if not isinstance(logits, Tensor):
            raise TypeError(
                "without a loss_fn, model must return a tensor or a mapping with 'logits', not "
                f"this {type(outputs).__name__}"
            )
        return logits, torch.as_tensor(targets, device=logits.device)

    def _losses(self, outputs: Any, targets: Any, count: int) -> Tensor:
        if self._loss_fn is None:
            return F.cross_entropy(outputs, targets, reduction="none")
        losses = self._loss_fn(outputs, targets)
        if losses.shape != (count,):
            raise ValueError(
                f"loss_fn must return one loss for each of the {count} samples, "
                f"not shape {tuple(losses.shape)}; torch's losses need reduction='none'"
            )
        return losses

    @torch.enable_grad()
    def _scores(self, outputs: Any, targets: Any, count: int) -> Tensor:
        """They only steer the draw. Its weights keep the gradient unbiased whatever they are."""
        if self._loss_fn is None and not targets.is_floating_point():
            return classifier_scores(outputs, targets)
        variables = []

        def variable(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.shape[:1] == (count,):
                variables.append(leaf.detach().requires_grad_())
                return variables[-1]
            return leaf

        total = self._losses(map_leaves(variable, outputs), targets, count).sum()
        if not variables:
            raise ValueError("model must return a tensor of floats with one row per sample")
        grads = torch.autograd.grad(total, variables, materialize_grads=True)
        flat = torch.cat([grad.reshape(count, -1) for grad in grads], 1)
        return flat.norm(dim=1, dtype=working_type(flat))
