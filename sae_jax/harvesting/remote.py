"""The functions that `process.call` and `process.stream` run in the model's process.

The calling process imports this module too, so each function imports PyTorch only when it runs.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sae_jax.data.harvested import Origin, cut_into_tokens
from sae_jax.errors import UsageError
from sae_jax.harvesting.request import HarvestPlan, HarvestRequest

if TYPE_CHECKING:
    import pyarrow as pa

    from sae_jax.harvesting.corpus import Corpus
    from sae_jax.harvesting.splicing import Splicer

_LENS_ROWS = 512
_RESIDUAL_STREAM = re.compile(r"[^:]*\.\d+(\.(mlp|attn|self_attn|attention))?")
"""Matches a layer, and its two halves, which add to the residual stream."""
_last_splicer: dict[str, Splicer] = {}


def write_shards(request: HarvestRequest, corpus: Corpus, out: Path) -> Iterator[HarvestPlan | int]:
    from sae_jax.harvesting import shards

    return shards.write(request, corpus, out)


def _splicer(key: str, origin: Origin, inputs: pa.Table) -> Splicer:
    """All trials of a run use the same splicer, so the last one is kept."""
    from sae_jax.harvesting.splicing import Splicer

    if key not in _last_splicer:
        _last_splicer.clear()
        _last_splicer[key] = Splicer(origin, inputs)
    return _last_splicer[key]


def rows_to_splice(key: str, origin: Origin, inputs: pa.Table) -> list[np.ndarray]:
    return _splicer(key, origin, inputs).rows


def splice(key: str, origin: Origin, inputs: pa.Table, rows: np.ndarray) -> dict[str, np.ndarray]:
    return _splicer(key, origin, inputs).splice(rows)


def rows_of_text(origin: Origin, text: str) -> tuple[list[str], np.ndarray]:
    """Return the tokens with their activations, or the whole text with its pooled row."""
    from sae_jax.harvesting.hooked_model import load_origin
    from sae_jax.harvesting.inputs import Tokeniser

    hook, pool = origin.get("hook", origin["hook_name"]), origin.get("pool")
    tokeniser = Tokeniser(net := load_origin(origin), origin.get("context_size"))
    if not (sequences := tokeniser.sequences([text])[0][: 1 if pool else None]):
        raise UsageError("The text has no tokens.")
    tokens, rows = list[str](), []
    for ids, part, ends in sequences:
        ((_, batch),) = tokeniser.batches([ids])
        rows.append(net.activations(batch, [hook], pool)[hook][0].float().cpu().numpy())
        tokens += [part] if pool else cut_into_tokens(part, ends)
    return tokens, np.concatenate(rows)


def logit_lens(origin: Origin, directions: np.ndarray, count: int) -> dict[str, object]:
    """Pass each direction through a causal model's last normalisation and its output layer.

    In the result, `promoted` has the `count` tokens whose logits a direction raises most and then
    those it lowers most, as indices into `words`. `effects` has the changes. The result is empty
    unless the directions lie in the residual stream.
    """
    import torch

    from sae_jax.harvesting.hooked_model import load_origin

    if not _RESIDUAL_STREAM.fullmatch(origin["hook_name"]):
        return {}
    net = load_origin(origin)
    head, effects, tokens = net.model.get_output_embeddings().weight, [], []
    if head.shape[1] != directions.shape[1]:
        return {}
    outer = (part for name, part in net.base.named_modules() if not re.search(r"\d", name))
    *_, norm = [part for part in outer if "Norm" in type(part).__name__] or [torch.nn.Identity()]
    with torch.inference_mode():
        # A shift of all logits changes no probability, so their mean is removed.
        head = head[: len(net.tokeniser)] - head.mean(0)
        for part in torch.from_numpy(directions).to(head).split(_LENS_ROWS):
            logits = (norm(part) - norm(0 * part)) @ head.T / part.shape[1] ** 0.5
            ends = [logits.topk(min(count, len(head)), largest=side) for side in (True, False)]
            effects.append(torch.cat([end.values for end in ends], 1).float().cpu().numpy())
            tokens.append(torch.cat([end.indices for end in ends], 1).cpu().numpy())
    used, indices = np.unique(np.concatenate(tokens), return_inverse=True)
    words = net.tokeniser.batch_decode(used[:, None].tolist())
    return {"words": words, "promoted": np.int32(indices), "effects": np.concatenate(effects)}
