"""Fine-tunes MiniLM on Banking77 twice: with sentence-transformers' ranking loss, and with ours.

    python examples/banking77.py FOLDER

The folder holds train.csv and test.csv from banking_data/ in
https://github.com/PolyAI-LDN/task-specific-datasets (Casanueva et al., 2020; CC BY 4.0).
It needs: pip install ".[sentence-transformers]" "sentence-transformers[train]"
"""

import argparse
import tempfile
from pathlib import Path

import torch
from banking77_data import Banking77
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses as original

from fastmine.compat import sentence_transformers as fused

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()

banking = Banking77(args.folder)
data = Dataset.from_list([{"anchor": one, "positive": other} for _, one, other in banking.pairs])

print(f"before: accuracy {banking.accuracy(SentenceTransformer(args.model)):.2%}")
curves = []
for name, losses in (("sentence-transformers", original), ("fastmine", fused)):
    model = SentenceTransformer(args.model)
    loss = losses.MultipleNegativesRankingLoss(model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = SentenceTransformerTrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=24,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        trainer = SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=loss)
        trainer.train()
    curves.append(torch.tensor([log["loss"] for log in trainer.state.log_history if "loss" in log]))
    print(f"{name}: mean loss {curves[-1].mean():.5f}, accuracy {banking.accuracy(model):.2%}")
print(loss.last_path)
print(f"the two losses of a step differ by at most {(curves[0] - curves[1]).abs().max():.1e}")
