"""Triplet training in a plain PyTorch loop, on made-up identities."""

import torch

import fastmine

torch.manual_seed(0)

# 100 identities with 20 samples each. Eight features tell them apart, under 24 of loud noise.
labels = torch.arange(100).repeat_interleave(20)
signal = torch.randn(100, 8)[labels] + 0.2 * torch.randn(len(labels), 8)
samples = torch.cat([signal, 2 * torch.randn(len(labels), 24)], dim=1)
seen, unseen = (labels < 80).nonzero()[:, 0], labels >= 80

model = torch.nn.Linear(32, 16)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
criterion = fastmine.TripletLoss(mining="semihard", margin=0.2)


@torch.no_grad()
def recall() -> float:
    """How often an unseen sample's nearest neighbour has its identity."""
    _, nearest = fastmine.nearest_neighbors(model(samples[unseen]), k=1)
    return (labels[unseen][nearest[:, 0]] == labels[unseen]).float().mean().item()


before = recall()
for step in range(100):
    rows = seen[torch.randperm(len(seen))[:256]]
    loss = criterion(model(samples[rows]), labels[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 25 == 0:
        stats = criterion.stats
        print(
            f"step {step}: loss {loss.item():.3f}, {stats.active} of {stats.mined} triplets active"
        )
print(f"recall@1: {before:.2f} before, {recall():.2f} after")
