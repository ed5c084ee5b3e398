"""Your own training loop on several ranks, mining across all of their rows.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torchrun_loop.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from fastmine import TripletLoss
from fastmine.distributed import GlobalBatchLoss
from fastmine.sampler import IdentitySampler


def train() -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Twenty identities that differ in 8 features, hidden among 24 features of louder noise.
    torch.manual_seed(0)
    labels = torch.arange(20).repeat_interleave(30)
    signal = torch.randn(20, 8)[labels] + 0.2 * torch.randn(600, 8)
    inputs = torch.cat([signal, 2 * torch.randn(600, 24)], dim=1)

    sampler = IdentitySampler(labels, 75, 6, batches=60, rank=rank, world_size=ranks)
    loader = DataLoader(TensorDataset(inputs, labels), batch_sampler=sampler)
    model = DistributedDataParallel(torch.nn.Linear(32, 16))
    criterion = GlobalBatchLoss(TripletLoss(mining="all"))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for step, (x, y) in enumerate(loader, 1):
        loss = criterion(model(x), y)  # the same number on every rank
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and criterion.stats and (step == 1 or step % 20 == 0):
            print(f"step {step}: loss {loss.item():.5f}, {criterion.stats.active} active triplets")


dist.init_process_group("gloo")
train()  # a function, so that the model lets go of the group before that is destroyed
dist.destroy_process_group()
