"""Tiny models with random weights, built from their configs, and data for them."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

WORDS = [f"w{n}" for n in range(40)] + ["<b>", "</script>", "=1"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def _tokeniser(*, with_markers):
    import tokenizers
    import transformers

    vocabulary = {word: n for n, word in enumerate([*SPECIAL, *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    roles = {"bos_token": "[CLS]", "unk_token": "[UNK]"}
    if with_markers:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
        )
        roles |= {"pad_token": "[PAD]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **roles)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Their folders, by name."""
    import torch
    import transformers as t

    torch.manual_seed(0)
    torch.set_num_threads(1)  # Threads only slow such tiny models, and the other test workers.
    root, words = tmp_path_factory.mktemp("models"), len(SPECIAL) + len(WORDS)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.3}
    text = sizes | {"vocab_size": words, "max_position_embeddings": 32}
    square = t.ViTImageProcessorPil(size={"height": 16, "width": 16})
    parts = {
        "causal": (t.GPT2LMHeadModel(t.GPT2Config(**text)), _tokeniser(with_markers=False)),
        "bert": (
            t.BertForMaskedLM(t.BertConfig(**text, intermediate_size=24)),
            _tokeniser(with_markers=True),
        ),
        "vit": (
            t.ViTModel(t.ViTConfig(**sizes, intermediate_size=24, image_size=16, patch_size=4)),
            square,
        ),
        "resnet": (
            t.ResNetForImageClassification(
                t.ResNetConfig(embedding_size=8, hidden_sizes=[12, 16], depths=[1, 1])
            ),
            square,
        ),
    }
    for name, (model, preprocessing) in parts.items():
        model.save_pretrained(root / name)
        preprocessing.save_pretrained(root / name)
    return {name: root / name for name in parts}


@pytest.fixture(scope="session")
def reviews():
    """Texts of many lengths. Only those of the kind `b` have the word w0."""
    rng = np.random.default_rng(0)
    kinds = rng.choice(["a", "b"], 400)
    words = [[*rng.choice(WORDS[1:], rng.integers(3, 20)), *["w0"] * 3 * (k == "b")] for k in kinds]
    return pd.DataFrame({"kind": kinds, "review": [" ".join(own) for own in words]})


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(60):
        pixels = rng.integers(128, size=(20 + number % 3, 24, 3), dtype=np.uint8)
        (own := folder / ("dark", "light")[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels + np.uint8(127 * (number % 2))).save(own / f"{number:02}.png")
    return folder
