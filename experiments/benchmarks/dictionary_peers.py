"""SAELens and sparsify, each trained as its own trainer does it, on rows held in memory."""

import itertools
import os
from collections.abc import Callable, Iterator
from unittest import mock

import torch

if not torch.cuda.is_available():  # PyTorch brings Triton, which sparsify then uses unasked.
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"

import sae_lens
import sparsify
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from schedulefree import ScheduleFreeWrapper
from sparsify import muon
from sparsify.sign_sgd import SignSGD

Rebuild = Callable[[torch.Tensor], torch.Tensor]
_NEWTON_SCHULZ = muon.quintic_newtonschulz


def batches(rows: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    while True:
        order = torch.randperm(len(rows), generator=generator)
        for start in range(0, len(rows) - size + 1, size):
            yield rows[order[start : start + size]]


@torch.no_grad()
def unexplained(rebuild: Rebuild, rows: torch.Tensor, targets: torch.Tensor | None = None) -> float:
    targets = rows if targets is None else targets
    pairs = zip(rows.split(1024), targets.split(1024), strict=True)
    error = sum((rebuild(x) - y).square().sum().item() for x, y in pairs)
    return error / (targets - targets.mean(0)).square().sum().item()


def _in_float32(gradient: torch.Tensor, steps: int) -> torch.Tensor:
    """Muon casts to bfloat16, which is many times slower on a CPU with no instructions for it."""
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.float):
        return _NEWTON_SCHULZ(gradient, steps)


def train_sparsify(
    rows: torch.Tensor,
    targets: torch.Tensor | None = None,
    *,
    hidden: int,
    active: int,
    steps: int,
    batch_size: int,
    optimizer: str,
    rate: float,
    decay: float = 0.5,
    bfloat16: bool = False,
) -> Rebuild:
    """Its trainer needs a language model, so this is that trainer's step around its coder.

    The rate of `adam` and `muon` falls to zero over the last `decay` of the steps. `signum` is
    schedule-free. With `targets` it is a skip transcoder, whose directions keep their lengths.
    """
    torch.manual_seed(0)
    views, transcodes = (rows,) if targets is None else (rows, targets), targets is not None
    kind = {"transcode": transcodes, "skip_connection": transcodes}
    config = sparsify.SparseCoderConfig(num_latents=hidden, k=active, **kind)
    coder = sparsify.SparseCoder(rows.shape[1], config, rows.device)
    coder.b_dec.data = views[-1].mean(0)
    muon.quintic_newtonschulz = _NEWTON_SCHULZ if bfloat16 else _in_float32
    if optimizer == "signum":
        solvers = [ScheduleFreeWrapper(SignSGD(coder.parameters(), rate), momentum=0.95)]
        solvers[0].train()
    else:
        matrices = [p for p in coder.parameters() if p.ndim > 1 and optimizer == "muon"]
        others = [p for p in coder.parameters() if p.ndim == 1 or not matrices]
        solvers = [torch.optim.Adam(others, rate, fused=True)]
        solvers += [muon.Muon(matrices, rate, ddp=False)] if matrices else []
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            solver, lambda step: min((step + 1) / (0.02 * steps), 1, (1 - step / steps) / decay)
        )
        for solver in solvers * (optimizer != "signum")
    ]
    for batch in itertools.islice(
        zip(*(batches(v, batch_size) for v in views), strict=True), steps
    ):
        if not transcodes:
            coder.set_decoder_norm_to_unit_norm()
        with torch.autocast(rows.device.type, torch.bfloat16, enabled=bfloat16):
            loss = coder(*batch).fvu
        loss.backward()
        if not transcodes:
            coder.remove_gradient_parallel_to_decoder_directions()
        for part in solvers + schedules:
            part.step()
        coder.zero_grad()
    if optimizer == "signum":
        solvers[0].eval()
    return lambda x: coder(x).sae_out


def train_saelens(
    rows: torch.Tensor,
    config: sae_lens.TrainingSAEConfig,
    *,
    steps: int,
    batch_size: int,
    rate: float,
    bfloat16: bool = False,
) -> sae_lens.TrainingSAE:
    torch.manual_seed(0)
    model = sae_lens.TrainingSAE.from_dict(config.to_dict()).to(rows.device)
    model.b_dec.data = rows.mean(0)
    training = SAETrainerConfig(
        total_training_samples=steps * batch_size,
        train_batch_size_samples=batch_size,
        lr=rate,
        lr_end=rate / 100,
        lr_warm_up_steps=steps // 50,
        lr_decay_steps=steps // 5,
        dead_feature_window=steps // 10,
        device=str(rows.device),
        autocast=bfloat16,
    )
    trainer = SAETrainer(training, model, batches(rows, batch_size))
    trainer.optimizer.param_groups[0]["fused"] = True
    return trainer.fit()
