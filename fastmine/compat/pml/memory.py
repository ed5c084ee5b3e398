"""The cross-batch memory, handing its loss a rule where the original lists every pair."""

from typing import Any

import torch
from pytorch_metric_learning import losses as original
from pytorch_metric_learning.utils.common_functions import concatenate_indices_tuples
from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_pairs, convert_to_triplets
from torch import Tensor

from ...torch_private import EditsLoadedState, has_forward_hooks
from ..paths import Path, Unfusable
from .batches import batch_from_labels, geometry_of
from .lazy_tuple import MinedTuple
from .loss_base import FusedLoss
from .miners import FusedMiner
from .selections import EVERY_PAIR, Pairs


class CrossBatchMemory(EditsLoadedState, original.CrossBatchMemory):
    """The original's queue. An anchor's own copy is left out before mining, not after."""

    @property
    def last_path(self) -> Path | None:
        """How the last call was served: fused only if the loss and the miner both were."""
        for part in (self.miner, self.loss):
            if part is not None and not isinstance(part, FusedMiner | FusedLoss):
                return Path(False, f"{type(part).__name__} has no kernel")
        mining = None if self.miner is None else self.miner.last_path
        return mining if mining and not mining.fused else self.loss.last_path

    def get_extra_state(self) -> Tensor:
        """Where the queue stands, as a tensor so that safetensors can store it."""
        return torch.tensor([self.queue_idx, self.has_been_filled], dtype=torch.int64)

    def set_extra_state(self, state: Tensor) -> None:
        self.queue_idx, self.has_been_filled = int(state[0]), bool(state[1])

    def edit_loaded_state(self, state: dict[str, Any], prefix: str) -> None:
        # The original stores no position. As there, the queue then stays where it stands.
        state.setdefault(f"{prefix}_extra_state", self.get_extra_state())
        # The queue has the types of the last batch, which loading must not round away.
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer.to(state.get(prefix + name, buffer).dtype))

    # torch.compile cannot follow a `MinedTuple`.
    forward = torch.compiler.disable(original.CrossBatchMemory.forward)

    def create_indices_tuple(
        self,
        embeddings: Tensor,
        labels: Tensor,
        E_mem: Tensor,
        L_mem: Tensor,
        input_indices_tuple: Any,
        do_remove_self_comparisons: bool,
    ) -> tuple[Tensor, ...]:
        sides = (embeddings, labels, E_mem, L_mem)
        try:
            mined = self._select(sides, self.curr_batch_idx if do_remove_self_comparisons else None)
        except Unfusable:
            return super().create_indices_tuple(
                *sides, input_indices_tuple, do_remove_self_comparisons
            )
        if input_indices_tuple is None:
            return mined
        convert = convert_to_triplets if len(mined) == 3 else convert_to_pairs
        return concatenate_indices_tuples(mined, convert(input_indices_tuple, labels))

    def _select(
        self, sides: tuple[Tensor, Tensor, Tensor, Tensor], own_rows: Tensor | None
    ) -> MinedTuple:
        # The queue is not copied: the loss is done with it before the next batch goes in.
        miner, loss = self.miner, self.loss
        if miner is None and isinstance(loss, FusedLoss):
            loss._require_fusable(sides[0], sides[2])
            geometry = geometry_of(loss.distance)
            return MinedTuple(Pairs(batch_from_labels(*sides, geometry, own_rows), EVERY_PAIR))
        if not isinstance(miner, FusedMiner) or _adds_steps(miner):
            raise Unfusable
        miner.reset_stats()
        mined = miner.select(*sides, own_rows, copy_refs=False)
        miner.output_assertion(mined)
        return mined


def _adds_steps(miner: FusedMiner) -> bool:
    """Whether a subclass or a hook does more on a call than `select` would."""
    kind = type(miner)
    redefined = (kind.mine, kind.forward) != (FusedMiner.mine, FusedMiner.forward)
    return redefined or has_forward_hooks(miner)
