"""Banking77 as pairs of queries with one intent, and a model's accuracy on its test queries."""

import csv
import random
from collections import defaultdict
from pathlib import Path

from sentence_transformers import SentenceTransformer


class Banking77:
    def __init__(self, folder: Path) -> None:
        train, test = (_queries_by_intent(folder / f"{split}.csv") for split in ("train", "test"))
        draw = random.Random(0).sample
        self.known = [(intent, text) for intent, texts in train.items() for text in draw(texts, 5)]
        self.asked = [(intent, text) for intent, texts in test.items() for text in texts]
        # Each is the number of an intent, and two of its queries.
        self.pairs = [
            (i, *draw(texts, 2)) for i, texts in enumerate(train.values()) for _ in range(40)
        ]

    def accuracy(self, model: SentenceTransformer) -> float:
        """How often a test query's nearest training query, of five per intent, has its intent."""
        embeddings = (model.encode([text for _, text in side]) for side in (self.asked, self.known))
        found = [self.known[i][0] for i in model.similarity(*embeddings).argmax(1)]
        return sum(a == b for a, (b, _) in zip(found, self.asked, strict=True)) / len(found)


def _queries_by_intent(path: Path) -> dict[str, list[str]]:
    queries = defaultdict(list)
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            queries[row["category"]].append(row["text"])
    return queries
