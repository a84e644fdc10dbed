"""Take a Hugging Face model's activations for `sae-jax learn`, and judge what was learnt.

    python -m experiments.learn.activations --model=MODEL --data=DATA --out=FOLDER
    python -m experiments.learn.activations --model=MODEL --data=TEXT --judge=RUN

`--out` writes Parquet shards of the residual stream after `--layer` blocks, one row a token.
`--judge` puts a trained model's reconstruction in that stream's place, and prints the share of
the language model's cross-entropy that it recovers. It needs `torch` and `transformers`.
"""

import gzip
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from absl import app, flags

import sae_jax
from sae_jax.data import Source, load_unlabelled

_MODEL = flags.DEFINE_string("model", None, "A causal language model, or a vision transformer.")
_DATA = flags.DEFINE_string("data", None, "A text file, or images as `--data` takes them.")
_LAYER = flags.DEFINE_integer("layer", 4, "Blocks before the activations are taken.")
_TOKENS = flags.DEFINE_integer("tokens", 262_144, "The most tokens to take.")
_OUT = flags.DEFINE_string("out", None, "A new folder for the shards.")
_JUDGE = flags.DEFINE_string("judge", None, "A run or model trained on such shards.")
flags.mark_flags_as_required(["model", "data"])
flags.mark_flags_as_mutual_exclusive(["out", "judge"], required=True)

CONTEXT = 128
IMAGE_SIDE = 112
_SEQUENCES_A_BATCH = 16
_BATCHES_A_SHARD = 8
_WORDS_SHOWN = 6


class _Reached(Exception):
    """Carries the activations out of a forward pass, whose later blocks are not needed."""


def block_of(model: torch.nn.Module, layer: int) -> torch.nn.Module:
    depth = model.config.num_hidden_layers
    lists = (part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
    return next(blocks for blocks in lists if len(blocks) == depth)[layer]


def stream_before(block: torch.nn.Module, forward: Callable[[], object]) -> np.ndarray:
    """(sequences, tokens, width). The first token is left out: it is a marker, and an outlier."""

    def stop(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        raise _Reached(inputs[0])

    with block.register_forward_pre_hook(stop):
        try:
            forward()
        except _Reached as reached:
            return reached.args[0][:, 1:].numpy()
    raise RuntimeError("The model never reached that block.")


def text_batches(tokenizer: transformers.PreTrainedTokenizerBase, path: Path) -> list[torch.Tensor]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        tokens = tokenizer(file.read(), verbose=False)["input_ids"][: _TOKENS.value]
    rows = torch.tensor(tokens[: len(tokens) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
    marked = torch.nn.functional.pad(rows, (1, 0), value=tokenizer.bos_token_id)
    return list(marked.split(_SEQUENCES_A_BATCH))


def as_table(stream: np.ndarray, first: int, **columns: list[str]) -> pa.Table:
    sequences, tokens, width = stream.shape
    values = pa.array(stream.astype(np.float16).ravel())
    return pa.table(
        {
            "activations": pa.FixedSizeListArray.from_arrays(values, width),
            "sequence": np.repeat(first + np.arange(sequences), tokens),
            **columns,
        }
    )


def text_tables(name: str, path: Path) -> Iterator[pa.Table]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()
    for number, batch in enumerate(text_batches(tokenizer, path)):
        stream = stream_before(block_of(model, _LAYER.value), lambda batch=batch: model(batch))
        pieces = [[tokenizer.decode([token]) for token in row[1:]] for row in batch.tolist()]
        text = [
            f"{''.join(row[max(0, at - _WORDS_SHOWN) : at])}[{piece}]"
            for row in pieces
            for at, piece in enumerate(row)
        ]
        yield as_table(stream, number * _SEQUENCES_A_BATCH, text=text)


def image_tables(name: str, source: str) -> Iterator[pa.Table]:
    model = transformers.AutoModel.from_pretrained(name).eval()
    count = _TOKENS.value // (IMAGE_SIDE // model.config.patch_size) ** 2
    images = load_unlabelled(Source(source), validation=False).train.x[:count]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    pixels = ((torch.tensor(images) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    for number, batch in enumerate(pixels.split(_SEQUENCES_A_BATCH)):
        large = torch.nn.functional.interpolate(batch, IMAGE_SIDE, mode="bicubic")
        stream = stream_before(block_of(model, _LAYER.value), lambda large=large: model(large))
        yield as_table(stream, number * _SEQUENCES_A_BATCH)


def write_shards(tables: Iterator[pa.Table], folder: Path) -> None:
    folder.mkdir(parents=True)
    for number in itertools.count():
        if not (shard := list(itertools.islice(tables, _BATCHES_A_SHARD))):
            return
        pq.write_table(
            pa.concat_tables(shard),
            folder / f"{number:05}.parquet",
            compression="none",
            use_dictionary=False,
        )


def cross_entropies(name: str, path: Path, run: str) -> dict[str, float]:
    """With the stream as it is, as the autoencoder rebuilds it, and set to zero."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    batches = text_batches(transformers.AutoTokenizer.from_pretrained(name), path)
    autoencoder = sae_jax.load(run)

    def rebuilt(stream: torch.Tensor) -> torch.Tensor:
        rows = autoencoder.predict(stream.flatten(0, 1).numpy())
        return torch.tensor(rows).view(stream.shape)

    def loss_with(change: Callable[[torch.Tensor], torch.Tensor]) -> float:
        def splice(_: torch.nn.Module, inputs: tuple) -> tuple:
            stream, *others = inputs
            return torch.cat([stream[:, :1], change(stream[:, 1:])], dim=1), *others

        with block_of(model, _LAYER.value).register_forward_pre_hook(splice):
            losses = [model(batch, labels=batch).loss.item() for batch in batches]
        return float(np.average(losses, weights=[len(batch) for batch in batches]))

    changes = {"intact": lambda stream: stream, "rebuilt": rebuilt, "zero": torch.zeros_like}
    return {label: loss_with(change) for label, change in changes.items()}


@torch.inference_mode()
def main(_: list[str]) -> None:
    name, data = _MODEL.value, _DATA.value
    if _JUDGE.value:
        losses = cross_entropies(name, Path(data), _JUDGE.value)
        recovered = (losses["zero"] - losses["rebuilt"]) / (losses["zero"] - losses["intact"])
        print(*(f"{label} {loss:.3f}" for label, loss in losses.items()), sep=", ")
        print(f"Cross-entropy recovered: {recovered:.1%}")
    elif hasattr(transformers.AutoConfig.from_pretrained(name), "patch_size"):
        write_shards(image_tables(name, data), Path(_OUT.value))
    else:
        write_shards(text_tables(name, Path(data)), Path(_OUT.value))


if __name__ == "__main__":
    app.run(main)
