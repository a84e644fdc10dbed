"""Judge an export by SAELens's own code: python -m experiments.learn.splice RUN SHARDS."""

import sys
import tempfile

import sae_lens
import torch
from sae_lens import evals
from sae_lens.load_model import load_model
from sae_lens.training.activation_scaler import ActivationScaler

import sae_jax
from sae_jax.data import Source
from sae_jax.studies.learn.judging import held_out_records
from sae_jax.studies.learn.study import STUDY

_TOLERANCE = 0.01


@torch.no_grad()
def main(folder: str, shards: str) -> bool:
    run, data = sae_jax.open_run(folder), STUDY.load(Source(shards), None)
    with tempfile.TemporaryDirectory() as scratch:
        run.model.export(scratch)
        sae = sae_lens.SAE.load_from_disk(scratch)
    about = sae.cfg.metadata
    model = load_model(
        about.model_class_name, about.model_name, "cpu", about.model_from_pretrained_kwargs
    )
    records, _ = held_out_records(data, run.model.settings.judged_tokens)
    losses, kls = [], []
    for ids in data.harvested.inputs(records)["input_ids"].to_pylist():
        given = sae, model, ActivationScaler(), torch.tensor([ids]), True, True
        found = evals.get_recons_loss(*given, about.exclude_special_tokens)
        losses.append(found["ce_loss_with_sae"][0, 1:])
        kls.append(found["kl_div_with_sae"][0, 1:-1])
    ours = next(row for row in run.results if row["selected"])
    gaps = []
    for column, values in (("test_ce", losses), ("test_kl", kls)):
        theirs = torch.cat(values).mean().item()
        print(f"{column}: {ours[column]:.5f} here, and {theirs:.5f} in SAELens")
        gaps.append(abs(theirs - ours[column]))
    return max(gaps) < _TOLERANCE


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
