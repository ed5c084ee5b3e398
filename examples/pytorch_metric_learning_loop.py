"""A pytorch-metric-learning script in which one import has changed: pip install ".[pml]"

The data is scikit-learn's copy of the UCI handwritten digits.
"""

import torch
from sklearn.datasets import load_digits

# Was: from pytorch_metric_learning import distances, losses, miners
from fastmine.compat.pml import distances, losses, miners

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
distance = distances.CosineSimilarity()
criterion = losses.TripletMarginLoss(margin=0.2, distance=distance)
miner = miners.TripletMarginMiner(margin=0.2, type_of_triplets="semihard", distance=distance)


@torch.no_grad()
def accuracy() -> float:
    """How often a held-out image's most similar training image shows the same digit."""
    nearest = distance(model(images[1300:]), model(images[:1300])).argmax(1)
    return (labels[nearest] == labels[1300:]).float().mean().item()


before = accuracy()
for epoch in range(8):
    for rows in torch.randperm(1300).split(260):
        embeddings = model(images[rows])
        loss = criterion(embeddings, labels[rows], miner(embeddings, labels[rows]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}, {miner.num_triplets:,} triplets mined")
print(criterion.last_path)
print(f"nearest-neighbour accuracy: {before:.2f} before, {accuracy():.2f} after")
