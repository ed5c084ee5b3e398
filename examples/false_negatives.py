"""Fine-tunes MiniLM on Banking77 with InfoNCE, without and with `key_ids`.

    python examples/false_negatives.py FOLDER

With 77 intents, many pairs of a batch share one, and plain InfoNCE pushes those apart. `key_ids`
leaves them out of the negatives. The folder is that of banking77.py.
It needs: pip install ".[sentence-transformers]"
"""

import argparse
import random
from pathlib import Path

import torch
from banking77_data import Banking77
from sentence_transformers import SentenceTransformer

import fastmine

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--backend")
args = parser.parse_args()
banking = Banking77(args.folder)

for masks in (False, True):
    torch.manual_seed(0)
    model, draw = SentenceTransformer(args.model, device="cpu").train(), random.Random(0).sample
    criterion = fastmine.InfoNCELoss(temperature=0.05, backend=args.backend)
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(args.steps):
        intents, *sides = zip(*draw(banking.pairs, args.batch_size), strict=True)
        queries, keys = (
            model(model.preprocess(list(side)))["sentence_embedding"] for side in sides
        )
        loss = criterion(queries, keys, key_ids=intents if masks else None)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append([loss.item(), criterion.stats.accuracy])
    mean_loss, in_batch = torch.tensor(history).mean(0)
    print(
        f"{'with' if masks else 'without'} key_ids: mean loss {mean_loss:.4f}, "
        f"accuracy {in_batch:.1%} in the batches and {banking.accuracy(model):.2%} on the test"
    )
