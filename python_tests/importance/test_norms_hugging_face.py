"""Per-sample norms of Hugging Face's models, with their own inputs and outputs."""

import pytest
import torch

from fastmine import per_sample_grad_norms
from fastmine.importance.model_inputs import run_model, take_rows

from .networks import Wired, length, loss, randomised, trainable

transformers = pytest.importorskip("transformers")
SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8, "vocab_size": 20}
TEXT = SIZES | {"intermediate_size": 12}
IMAGES = TEXT | {"image_size": 4, "patch_size": 2}
CONFIGS = {
    "bert": TEXT,
    "roberta": TEXT,
    "mpnet": TEXT,
    "distilbert": SIZES | {"hidden_dim": 12},
    "modernbert": TEXT | {"pad_token_id": 0, "local_attention": 6},
    "llama": TEXT | {"num_key_value_heads": 1},
    "vit": IMAGES,
    "swin": {"image_size": 4, "patch_size": 1, "embed_dim": 8, "window_size": 2}
    | {"depths": [2], "num_heads": [2]},
    "dinov2": IMAGES | {"image_size": 6},  # so its positions are interpolated
}


def network(name, **options):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    return randomised(transformers.AutoModel.from_config(config, **options)).eval()


def tokenised(samples, steps):
    mask = torch.arange(steps) < torch.randint(2, steps + 1, (samples, 1))
    ids = torch.randint(2, 20, (samples, steps)).masked_fill(~mask, 1)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask.long()})


def check(model, inputs, loss_fn, samples):
    found = per_sample_grad_norms(model, inputs, loss_fn)
    losses = (
        loss_fn(run_model(model, take_rows(inputs, i))) for i in torch.arange(samples)[:, None]
    )
    expected = [length(torch.autograd.grad(x, trainable(model), allow_unused=True)) for x in losses]
    torch.testing.assert_close(found, torch.stack(expected), rtol=1e-5, atol=0)


# Eight samples are as many as the features, and five as many as an image's tokens.
@pytest.mark.parametrize(("samples", "options"), [(8, {}), (5, {"attn_implementation": "eager"})])
@pytest.mark.parametrize("name", CONFIGS)
def test_encoder_equals_a_loop_over_the_samples(name, samples, options):
    images = {"pixel_values": torch.randn(samples, 3, 4, 4).double()}
    inputs = images if "patch_size" in CONFIGS[name] else tokenised(samples, samples)
    check(network(name, **options), inputs, lambda output: loss(output.last_hidden_state), samples)


def test_two_towers_take_two_tokenizer_outputs():
    model = Wired(
        lambda m, *texts: [m.a(**text).pooler_output for text in texts], a=network("bert")
    )
    check(model, (tokenised(4, 4), tokenised(4, 6)), lambda pair: loss(pair[0] * pair[1]), 4)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_sentence_transformer_takes_its_own_features(pooling, tmp_path):
    library = pytest.importorskip("sentence_transformers.sentence_transformer")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    network("bert").save_pretrained(tmp_path)
    parts = library.modules
    modules = [parts.Transformer(str(tmp_path)), parts.Pooling(8, pooling), parts.Normalize()]
    model = library.SentenceTransformer(modules=modules, device="cpu").double().eval()
    features = model.preprocess(["a b", "c", "b b", "a"])
    assert any(isinstance(value, str) for value in features.values())
    check(model, features, lambda output: loss(output["sentence_embedding"]), 4)
    assert "sentence_embedding" not in features
