"""What `learn` asks of the model that its rows came from. Each runs in the model's process."""

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from sae_jax.data.harvested import Origin, cut
from sae_jax.errors import UsageError

if TYPE_CHECKING:
    from sae_jax.harvesting.splicing import Splicer

_LENS_ROWS = 512
_IN_THE_STREAM = re.compile(r"[^:]*\.\d+(\.(mlp|attn|self_attn|attention))?")
"""A layer's output, and what its two halves add to the residual stream."""
_splicers: dict[str, Splicer] = {}


def _splicer(name: str, origin: Origin, inputs: pa.Table) -> Splicer:
    """Every trial of a run has the same, so the latest is kept."""
    from sae_jax.harvesting.splicing import Splicer

    if name not in _splicers:
        _splicers.clear()
        _splicers[name] = Splicer(origin, inputs)
    return _splicers[name]


def rows_of(name: str, origin: Origin, inputs: pa.Table) -> list[np.ndarray]:
    return _splicer(name, origin, inputs).rows


def changes(name: str, origin: Origin, inputs: pa.Table, rows: np.ndarray) -> dict[str, np.ndarray]:
    return _splicer(name, origin, inputs).changes(rows)


def rows_of_text(origin: Origin, text: str) -> tuple[list[str], np.ndarray]:
    """Each token with its activations, or the whole text with its pooled row."""
    from sae_jax.harvesting.inputs import Tokeniser
    from sae_jax.harvesting.network import network_of

    network, hook, pool = (
        network_of(origin),
        origin.get("hook", origin["hook_name"]),
        origin.get("pool"),
    )
    tokeniser = Tokeniser(network, origin.get("context_size"))
    if not (sequences := tokeniser.sequences([text])[0][: 1 if pool else None]):
        raise UsageError("The text has no tokens.")
    tokens, rows = list[str](), []
    for ids, part, ends in sequences:
        ((_, batch),) = tokeniser.batches([ids])
        rows.append(network.activations(batch, [hook], pool)[hook][0].float().cpu().numpy())
        tokens += [part] if pool else cut(part, ends)
    return tokens, np.concatenate(rows)


class Promoted(NamedTuple):
    """For each direction, the tokens whose scores it raises most, and then those it lowers."""

    words: list[str]
    tokens: np.ndarray
    """Places in `words`."""
    effects: np.ndarray


def promoted(origin: Origin, directions: np.ndarray, count: int) -> Promoted | None:
    """By the logit lens: through the last normalisation and the output layer, and no other.

    None unless the directions lie in a causal model's residual stream.
    """
    import torch

    from sae_jax.harvesting.network import CAUSAL, network_of

    if origin["model_class_name"] != CAUSAL or not _IN_THE_STREAM.fullmatch(origin["hook_name"]):
        return None
    network = network_of(origin)
    head, library = network.model.get_output_embeddings().weight, network.tokeniser
    outer = (part for name, part in network.base.named_modules() if not re.search(r"\d", name))
    norms = [part for part in outer if "Norm" in type(part).__name__] or [torch.nn.Identity()]
    if head.shape[1] != directions.shape[1]:
        return None
    effects, tokens = [], []
    with torch.inference_mode():
        # A shift of all scores changes no probability.
        head = head[: len(library)] - head.mean(0)
        for part in torch.from_numpy(directions).to(head).split(_LENS_ROWS):
            scores = (norms[-1](part) - norms[-1](0 * part)) @ head.T / part.shape[1] ** 0.5
            ends = [scores.topk(min(count, len(head)), largest=side) for side in (True, False)]
            effects.append(torch.cat([end.values for end in ends], 1).float().cpu().numpy())
            tokens.append(torch.cat([end.indices for end in ends], 1).cpu().numpy())
    used, places = np.unique(np.concatenate(tokens), return_inverse=True)
    return Promoted(library.batch_decode(used[:, None].tolist()), places, np.concatenate(effects))
