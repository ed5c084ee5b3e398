"""Finds wrong labels: once a network fits the rest, they are the samples that still pull on it.

The data is scikit-learn's copy of the UCI handwritten digits: pip install scikit-learn
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import fastmine

WRONG = 50

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
spoiled = torch.randperm(len(labels))[:WRONG]
labels[spoiled] = (labels[spoiled] + torch.randint(1, 10, (WRONG,))) % 10

# Train briefly. A network that has had time to memorise the wrong labels no longer shows them.
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(60):
    optimizer.zero_grad()
    F.cross_entropy(model(images), labels).backward()
    optimizer.step()

logits = model(images).detach()
rankings = {
    "classifier_scores": fastmine.classifier_scores(logits, labels),
    "importance_scores": fastmine.importance_scores(logits, labels, mining="all"),
    "per_sample_grad_norms": fastmine.per_sample_grad_norms(
        model, images, lambda outputs: F.cross_entropy(outputs, labels, reduction="sum")
    ),
}
print(f"{WRONG} of {len(labels)} labels were made wrong. Among the {WRONG} highest of")
for name, scores in rankings.items():
    found = torch.isin(scores.topk(WRONG).indices, spoiled).sum()
    print(f"  {name}: {found} are wrong")
