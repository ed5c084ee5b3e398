"""Small batches that mine among every sample, through a bank of stored embeddings.

The data is scikit-learn's copy of the UCI handwritten digits: pip install scikit-learn
"""

import torch
from sklearn.datasets import load_digits

import fastmine

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
train, test = slice(1300), slice(1300, None)

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)


@torch.no_grad()
def accuracy() -> float:
    """How often a test image's nearest training image shows the same digit."""
    embeddings = torch.nn.functional.normalize(model(images))
    _, nearest = fastmine.nearest_neighbors(embeddings[test], embeddings[train], k=1)
    return (labels[nearest[:, 0]] == labels[test]).float().mean().item()


before = accuracy()
bank = model(images[train]).detach()
for epoch in range(8):
    for rows in torch.randperm(len(bank)).split(64):
        embeddings = model(images[rows])
        bank[rows] = embeddings.detach()
        loss = fastmine.triplet_loss(
            embeddings,
            labels[rows],
            mining="all",
            ref_embeddings=bank,
            ref_labels=labels[train],
            self_indices=rows,  # so that no anchor is its own positive
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
print(f"nearest-neighbour accuracy: {before:.2f} before, {accuracy():.2f} after")
