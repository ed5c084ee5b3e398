"""Fine-tunes all-MiniLM-L6-v2 in sentence-transformers' own trainer, with a fused loss.

The model learns to group support requests by what is asked for, rather than by product.
It needs: pip install ".[sentence-transformers]" "sentence-transformers[train]"
"""

import tempfile

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)

# Was: from sentence_transformers.sentence_transformer.losses import BatchAllTripletLoss
from fastmine.compat.sentence_transformers import BatchAllTripletLoss

REQUESTS = [
    ["I want a refund for the {}", "Give me my money back for this {}", "Can I return the {}?"],
    ["Where is my {}?", "The {} has not arrived yet", "When will the {} be delivered?"],
    ["My {} is broken", "The {} stopped working", "Can you repair this {}?"],
    ["How much is the {}?", "What does a {} cost?", "Is there a discount on the {}?"],
]


def requests_about(*products: str) -> dict[str, list]:
    rows = [
        (wording.format(product), label)
        for label, wordings in enumerate(REQUESTS)
        for wording in wordings
        for product in products
    ]
    return {"text": [text for text, _ in rows], "label": [label for _, label in rows]}


def accuracy(model: SentenceTransformer) -> float:
    """On unseen products: the share of triplets whose positive is nearer than the negative."""
    held_out = requests_about("telescope", "guitar", "lawn mower")
    embeddings, labels = model.encode(held_out["text"]), torch.tensor(held_out["label"])
    similarity, same = model.similarity(embeddings, embeddings), labels[:, None] == labels
    triplets = (same & ~torch.eye(len(labels), dtype=torch.bool))[:, :, None] & ~same[:, None]
    return (similarity[:, :, None] > similarity[:, None])[triplets].float().mean().item()


model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
loss = BatchAllTripletLoss(model, margin=0.5)
before = accuracy(model)
with tempfile.TemporaryDirectory() as folder:
    arguments = SentenceTransformerTrainingArguments(
        folder,
        max_steps=8,
        per_device_train_batch_size=24,
        batch_sampler="group_by_label",
        learning_rate=1e-4,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    data = Dataset.from_dict(requests_about("laptop", "kettle", "bicycle", "camera"))
    SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=loss).train()
print(loss.last_path)
print(f"triplet accuracy: {before:.2f} before, {accuracy(model):.2f} after")
