"""`harvest` beside a bare forward pass, and `learn --model` beside sparsify's trainer."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import sae_jax
from experiments.benchmarks.harness import Data, Row, fastest, timed
from sae_jax.data import read_inputs

MODEL, LAYERS, CONTEXT = "distilbert/distilgpt2", 3, 128
TOKENS, HIDDEN, ACTIVE = 512 * (CONTEXT - 1), 2048, (16, 32, 64)
HOOK, STEPS = f"h.{LAYERS - 1}", 64
OUR_TOKENS, OUR_STEPS = 33_000, 48
"""About as many as our defaults need to reach sparsify's FVU."""
_RATE = 0.008
"""sparsify's best on validation rows, of five from 0.002 to 0.03."""
_TIMED_TOKENS = 256 * (CONTEXT - 1)


def _cut_model(text: Path, tokens: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """Without the layers past the hook, which sparsify's command would run too; and its input."""
    import transformers

    transformers.logging.set_verbosity_error()
    tokeniser = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokeniser(text.read_text(encoding="utf-8")[: 8 * tokens], verbose=False)["input_ids"]
    rows = torch.tensor(ids[:tokens]).view(-1, CONTEXT - 1)
    model = transformers.AutoModel.from_pretrained(MODEL, n_layer=LAYERS, use_cache=False).eval()
    return model, torch.nn.functional.pad(rows, (1, 0), value=tokeniser.bos_token_id)


def _train_sparsify(text: Path, out: Path) -> None:
    """Its command needs a GPU, so this does what that does. One process serves the whole scan."""
    import datasets

    from experiments.benchmarks.dictionary_peers import sparsify

    model, ids = _cut_model(text, TOKENS)
    sequences = datasets.Dataset.from_dict({"input_ids": ids}).shuffle(0).with_format("torch")
    for k in ACTIVE:
        config = sparsify.TrainConfig(
            sparsify.SaeConfig(num_latents=HIDDEN, k=k),
            batch_size=len(ids) // STEPS,
            optimizer="adam",
            lr=_RATE,
            lr_warmup_steps=2,
            exclude_tokens=[int(ids[0, 0])],
            hookpoints=[HOOK],
            log_to_wandb=False,
            save_dir=str(out),
            run_name=str(k),
        )
        sparsify.Trainer(config, sequences, model).fit()


def _harvest_row(text: Path, scratch: Path) -> Row:
    """Both sides have the model loaded, and the peer has its tokens too."""
    model, ids = _cut_model(text, _TIMED_TOKENS)

    @torch.inference_mode()
    def forward(size: int, ids: torch.Tensor) -> None:
        for batch in ids.split(size):
            model(batch)

    size = fastest({n: functools.partial(forward, n) for n in (4, 16)}, ids[:16])
    take, times = functools.partial(sae_jax.harvest, MODEL, text, hook=HOOK, verbose=False), []
    take(scratch / "warm", tokens=CONTEXT)
    for turn in range(2):
        ours = functools.partial(take, scratch / f"timed{turn}", tokens=_TIMED_TOKENS)
        times.append([timed(work)[0] for work in (ours, lambda: forward(size, ids))])
    ours, theirs = np.min(times, axis=0)
    return Row(f"`harvest`, {_TIMED_TOKENS:,} tokens", ours, "The forward pass alone", theirs, "")


def _seconds(*command: object) -> float:
    """Of a process of its own, with no compilation cache."""
    words = [sys.executable, "-m", *map(str, command)]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return timed(lambda: subprocess.run(words, env=environment, check=True, capture_output=True))[0]


def _scan_rows(text: Path, other_text: Path, scratch: Path) -> Iterator[Row]:
    asked = {"hook": HOOK, "tokens": 8192, "verbose": False}
    x = np.float32(
        read_inputs(str(sae_jax.harvest(MODEL, other_text, scratch / "test", **asked))).x
    )

    def fvus(folders: list[Path]) -> str:
        errors = (np.mean((sae_jax.load(folder).predict(x) - x) ** 2) for folder in folders)
        return "/".join(f"{error / x.var(axis=0).mean():.3f}" for error in errors)

    theirs = _seconds(__name__, text, scratch / "theirs")
    their_fvus = fvus([scratch / f"theirs/{k}/{HOOK}" for k in ACTIVE])
    flags = {"model": MODEL, "hook": HOOK, "data": text, "tokens": OUR_TOKENS, "hidden": HIDDEN}
    flags |= {"iterations": OUR_STEPS, "judged_tokens": 0, "out": scratch / "ours"}
    flags |= {"scan": f"active={','.join(map(str, ACTIVE))}"}
    given = itertools.starmap("--{}={}".format, flags.items())
    ours = _seconds("sae_jax", "learn", "--nobaseline", "--noreport", *given)
    own = fvus([scratch / f"ours/models/{n}" for n in range(len(ACTIVE))])
    work = f"Recipe: from the name to three dictionaries, {OUR_TOKENS:,} tokens against {TOKENS:,}"
    yield Row(work, ours, "sparsify", theirs, f"FVU {own}, {their_fvus}")


def harvesting(data: Data) -> Iterator[Row]:
    """Activations of distilgpt2."""
    if not (data.folder and (data.folder / "valid.txt").exists()):
        print("(no valid.txt and test.txt: left out)", file=sys.stderr)
        return
    text, other_text = (data.folder.resolve() / name for name in ("valid.txt", "test.txt"))
    with tempfile.TemporaryDirectory() as scratch:
        yield _harvest_row(text, Path(scratch))
        yield from _scan_rows(text, other_text, Path(scratch))


if __name__ == "__main__":
    _train_sparsify(*map(Path, sys.argv[1:]))
