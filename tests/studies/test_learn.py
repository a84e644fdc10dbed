"""`learn` on rows that are sums of a few planted directions."""

import collections
import csv
import json
import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import PCA
from sklearn.metrics import r2_score

import sae_jax
from sae_jax import UsageError
from sae_jax.cli.main import execute
from sae_jax.data import Source
from sae_jax.data.shuffle import Shuffle
from sae_jax.engine import programs
from sae_jax.estimators import SparseAutoencoder
from sae_jax.models.learners.topk_ae import TopKAutoencoder
from sae_jax.models.learning import streaming_schedule
from sae_jax.optimize import minibatch, optimizers
from sae_jax.studies.learn.resolve import default_steps
from sae_jax.studies.learn.settings import LearnSettings
from sae_jax.studies.learn.study import STUDY

SHARDS, SHARD_ROWS = 4, 3000
_rng = np.random.default_rng(0)
PLANTED = _rng.normal(size=(64, 32))
CHOSEN = _rng.random((SHARDS * SHARD_ROWS, 64)).argsort(axis=1) < 3
X = (CHOSEN * _rng.uniform(1, 2, CHOSEN.shape)) @ PLANTED
X = np.float32(np.float16(7 * (X + 0.05 * _rng.normal(size=X.shape)) + np.arange(32)))
SMALL = {"hidden": 64, "active": 3, "batch_size": 128, "iterations": 600}
QUIET = {"baseline": False, "report": False}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number, rows in enumerate(np.split(np.arange(len(X)), SHARDS)):
        values = pa.FixedSizeListArray.from_arrays(np.float16(X[rows]).ravel(), 32)
        text = [f"=<b>row {row}" for row in rows]
        pq.write_table(pa.table({"v": values, "text": text}), folder / f"{number}.parquet")
    return folder


@pytest.fixture(scope="module")
def scanned(shards, tmp_path_factory):
    programs._program.cache_clear()
    scan = {"active": [1, 3, 12], "seed": [0, 1]}
    run = sae_jax.run("learn", shards, scan=scan, out=tmp_path_factory.mktemp("run"), **SMALL)
    return run, programs._program.cache_info().misses


@pytest.fixture(scope="module")
def run(scanned):
    return scanned[0]


def matched_cosine(first, second):
    first, second = (d / np.linalg.norm(d, axis=1, keepdims=True) for d in (first, second))
    cosines = first @ second.T
    return cosines[linear_sum_assignment(-cosines)].mean()


def table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def selected(run):
    return next(row for row in run.results if row["selected"])


def test_the_planted_directions_are_found_at_the_planted_sparsity(run):
    best, densest = selected(run), run.results[-1]
    assert densest["val_fvu"] < best["val_fvu"]
    assert best["active"] == 3
    assert best["dead_units"] <= 0.02 * 64
    assert matched_cosine(run.model.dictionary, PLANTED) > 0.95


def test_a_frontier_is_one_training_program(scanned):
    # Training and validation compile once each, and both for each of the three baselines.
    assert scanned[1] == 2 + 2 * 3


def test_scores_are_pooled_over_held_out_rows_in_their_own_units(run):
    places = np.load(run.folder / "models/best/predictions.npz")["ids"]
    rows = [SHARD_ROWS * int(place[0]) + int(place.split("[")[1][:-1]) for place in places]
    x, best = X[rows], selected(run)
    explained = r2_score(x, run.model.predict(x), multioutput="variance_weighted")
    assert best["test_fvu"] == pytest.approx(1 - explained, rel=1e-3)
    assert best["val_fvu"] == pytest.approx(best["test_fvu"], rel=0.2)
    assert best["l0"] == pytest.approx(np.count_nonzero(run.model.features(x)) / len(x), abs=0.02)
    pca = PCA(3).fit(np.delete(X, rows, axis=0))
    plain = r2_score(x, pca.inverse_transform(pca.transform(x)), multioutput="variance_weighted")
    assert best["baseline_test_fvu"] == pytest.approx(1 - plain, rel=2e-3)


def test_the_dictionary_is_in_the_units_of_the_data(run):
    codes, rebuilt = run.model.features(X[:50]), run.model.predict(X[:50])
    np.testing.assert_allclose(
        np.diff(rebuilt, axis=0), np.diff(codes, axis=0) @ run.model.dictionary, atol=1e-3
    )
    np.testing.assert_allclose(jax.jit(run.model.encode)(X[:50]), codes, atol=1e-4)


def test_units_are_shown_with_their_strongest_rows_as_plain_text(run):
    for unit in table(run.folder / "units.csv")[:54:9]:
        cells = [unit[f"example_{rank}"] for rank in range(1, 7)]
        assert not any(cell.startswith("=") for cell in cells)
        codes = run.model.features(X[[int(cell.split()[-1]) for cell in cells]])[
            :, int(unit["unit"])
        ]
        assert codes[0] == pytest.approx(float(unit["peak"]), rel=1e-3)
        assert (np.diff(codes) <= 1e-4).all()
        assert codes[-1] > np.quantile(run.model.features(X[:2000])[:, int(unit["unit"])], 0.97)
    page = (run.folder / "report.html").read_text()
    assert "&lt;b&gt;row" in page and "<b>row" not in page
    assert {"frontier", "density"} <= {path.stem for path in (run.folder / "figures").iterdir()}


def test_seeds_are_compared_by_their_best_match(run):
    first, second = (sae_jax.load(run.folder / "models" / n).dictionary for n in ("4", "5"))
    found = float(table(run.folder / "agreement.csv")[-1]["mean_cosine"])
    assert found == pytest.approx(matched_cosine(first, second), abs=1e-4)


@pytest.mark.parametrize("is_transcoder", [False, True])
@pytest.mark.slow
def test_a_run_that_loses_a_shard_resumes_to_the_same_weights(
    shards, run, tmp_path, monkeypatch, is_transcoder
):
    monkeypatch.setattr("sae_jax.models.learning._ROUND_VALUES", 128 * 32 * 50)
    programs._program.cache_clear()
    two_trials = {"scan": {"seed": [0, 1]}, "chunk": 2}
    settings = SMALL | QUIET | ({"data2": shards} if is_transcoder else two_trials)
    positions, lost, read = [], [], Shuffle.read

    def watched(self, position, count):
        positions.append(position)
        if lost and position >= 128 * 300:
            raise UsageError("Cannot use a shard.")
        return read(self, position, count)

    monkeypatch.setattr(Shuffle, "read", watched)
    whole = sae_jax.run("learn", shards, out=tmp_path / "whole", **settings)
    assert len(set(positions)) == len(positions) >= 12  # Trials share each read.
    if not is_transcoder:
        alone = [row["val_fvu"] for row in run.results if row["active"] == 3]
        assert [row["val_fvu"] for row in whole.results] == pytest.approx(alone, rel=0.05)
    lost.append(True)
    with pytest.raises(UsageError, match="shard"):
        sae_jax.run("learn", shards, out=tmp_path / "broken", **settings)
    lost.clear(), positions.clear()
    resumed = sae_jax.run("learn", shards, out=tmp_path / "broken", **settings)
    programs._program.cache_clear()
    assert 128 * 300 in positions and 128 * 200 not in positions
    jax.tree.map(np.testing.assert_array_equal, resumed.model.weights, whole.model.weights)


@pytest.mark.parametrize("learner", ["jumprelu_ae", "matryoshka_ae", "l1_ae"])
@pytest.mark.slow
def test_each_learner_meets_its_l0_and_exports_its_codes(shards, tmp_path, learner):
    given = SMALL | {"data": shards, "learner": learner, "out": tmp_path / "run"}
    flags = [f"--{name}={value}" for name, value in given.items()]
    assert execute(["learn", "--nobaseline", "--noreport", *flags]) == 0
    run = sae_jax.open_run(tmp_path / "run")
    assert selected(run)["l0"] == pytest.approx(3, rel=0.2)
    assert matched_cosine(run.model.dictionary, PLANTED) > 0.85
    run.model.export(tmp_path / "out")
    w = safetensors.numpy.load_file(tmp_path / "out/sae_weights.safetensors")
    preactivation = (X[:200] - w["b_dec"]) @ w["W_enc"] + w["b_enc"]
    codes = preactivation * (preactivation > w.get("threshold", 0))
    np.testing.assert_allclose(codes, run.model.features(X[:200]), atol=1e-4)
    np.testing.assert_allclose(
        codes @ w["W_dec"] + w["b_dec"], run.model.predict(X[:200]), atol=1e-3
    )
    np.testing.assert_allclose(sae_jax.load(tmp_path / "out").features(X[:200]), codes, atol=1e-4)


@pytest.mark.slow
def test_an_optimiser_is_a_name_a_function_or_a_transformation(tmp_path, monkeypatch):
    rates = minibatch.rate_schedule(0.01, "decay", 40)
    ways = [
        {"optimizer": "lion", "beta1": 0.5, "learning_rate": 0.01},
        {"optimizer": lambda rate: optax.lion(rate, 0.5), "learning_rate": 0.01},
        {"optimizer": optax.lion(rates, 0.5)},
        {"optimizer": optax.lion(rates, 0.95)},
    ]
    runs = [
        sae_jax.run("learn", X, out=tmp_path / str(n), **SMALL | QUIET | way | {"iterations": 40})
        for n, way in enumerate(ways)
    ]
    monkeypatch.setattr(optimizers, "_USER_OPTIMIZERS", {})  # A model opens without its optimiser.
    named, *others = (sae_jax.load(run.folder).dictionary for run in runs)
    same = [np.median(np.abs(other - named)) < 1e-3 * named.std() for other in others]
    assert same == [True, True, False]


class Louder(TopKAutoencoder):
    defaults = {"tied": False, "optimizer": "adam", "beta1": 0.3}

    def activate(self, encoder, preactivation):
        return 2 * super().activate(encoder, preactivation)


class Declared(Louder):
    def export(self):
        return sae_jax.Export("louder_topk", config={"k": self.active, "gain": 2})


@pytest.mark.slow
def test_a_learner_owns_its_defaults_and_its_export(tmp_path):
    scan, settings = {"learner": [Louder, Declared]}, SMALL | QUIET | {"iterations": 2}
    sae_jax.run("learn", X[:2000], scan=scan, out=tmp_path / "run", **settings)
    louder, declared = (sae_jax.load(tmp_path / "run/models" / n) for n in "01")
    s = louder.settings
    assert (s.tied, s.optimizer, s.beta1, s.beta2, s.k_anneal) == (False, "adam", 0.3, 0.9, 1)
    with pytest.raises(UsageError, match="no autoencoder with the code of louder"):
        louder.export(tmp_path / "out")
    declared.export(tmp_path / "out")
    config = json.loads((tmp_path / "out/cfg.json").read_text())
    assert (config["architecture"], config["k"], config["gain"]) == ("louder_topk", 3, 2)


@pytest.mark.slow
def test_tensorboard_gets_validation_measures_while_training(tmp_path, monkeypatch):
    monkeypatch.setattr("sae_jax.engine.chunks._WATCH_SECONDS", 0)
    monkeypatch.setattr("sae_jax.engine.chunks._WATCH_SHARE", np.inf)
    monkeypatch.setattr("sae_jax.models.learning._ROUND_VALUES", 128 * 32 * 20)
    curves = collections.defaultdict(dict)
    monkeypatch.setattr(
        "tensorboardX.SummaryWriter.add_scalar",
        lambda _, tag, value, step: curves[tag.partition("/")[2]].update({step: value}),
    )
    settings = SMALL | QUIET | {"iterations": 60, "revival": 0.0, "hidden": 512}
    (row,) = sae_jax.run("learn", X[:3000], out=tmp_path, tensorboard=True, **settings).results
    for name in ("val_fvu", "l0", "dead_units"):
        assert [*curves[name]] == [20, 40, 60]
        assert curves[name][60] == pytest.approx(row[name], rel=1e-3)
    assert curves["val_fvu"][20] > curves["val_fvu"][60]


def test_export_and_apply_from_the_command_line(run, shards, tmp_path, capsys):
    out = tmp_path / "out"
    for _ in range(2):
        assert execute(["export", str(run.folder), str(out)]) == 0
    assert execute(["apply", str(out), str(shards / "1.parquet"), str(tmp_path / "a.npz")]) == 0
    codes = np.load(tmp_path / "a.npz")["features"]
    np.testing.assert_allclose(codes[:200], run.model.features(X[3000:3200]), atol=1e-4)
    (out / "cfg.json").write_text("mine")
    assert execute(["export", str(run.folder), str(out)]) == 2
    assert execute(["export", str(run.folder / "models/baseline"), str(tmp_path / "b")]) == 2
    assert (out / "cfg.json").read_text() == "mine"
    assert "SAELens has no autoencoder" in capsys.readouterr().err


def test_a_folder_from_saelens_is_read_by_its_own_settings(tmp_path, rng):
    shapes = {"W_enc": (4, 9), "b_enc": 9, "W_dec": (9, 4), "b_dec": 4}
    w = {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    safetensors.numpy.save_file(w, tmp_path / "sae_weights.safetensors")
    config = {"architecture": "topk", "k": 2, "apply_b_dec_to_input": False}
    (tmp_path / "cfg.json").write_text(json.dumps(config | {"rescale_acts_by_decoder_norm": True}))
    x, lengths = rng.normal(size=(20, 4)), np.linalg.norm(w["W_dec"], axis=1)
    preactivation = (x @ w["W_enc"] + w["b_enc"]) * lengths
    codes = np.maximum(preactivation, 0) * (preactivation >= np.sort(preactivation)[:, -2, None])
    expected = codes / lengths @ w["W_dec"] + w["b_dec"]
    np.testing.assert_allclose(sae_jax.load(tmp_path).predict(x), expected, atol=1e-4)
    for fault in ({"architecture": "temporal"}, {"normalize_activations": "layer_norm"}):
        (tmp_path / "cfg.json").write_text(json.dumps(config | fault))
        with pytest.raises(UsageError, match=next(iter(fault.values()))):
            sae_jax.load(tmp_path)


def test_an_image_is_coded_tile_by_tile(tmp_path, rng):
    images = rng.integers(256, size=(60, 10, 7, 3), dtype=np.uint8)
    settings = {"patch_size": 4, "learner": "pca", "active": 48, "out": tmp_path}
    model = sae_jax.run("learn", images, **settings, **QUIET).model
    assert model.features(images).shape == (60, 3 * 2 * 48)
    np.testing.assert_allclose(model.predict(images), images, atol=0.01)
    tile = images[:, 4:8, :4].reshape(60, 48)
    codes = model.features(images).reshape(60, 6, 48)[:, 2]
    np.testing.assert_allclose(np.diff(codes @ model.dictionary - tile, axis=0), 0, atol=0.01)


def test_the_estimator_streams_shards_and_scores_by_explained_variance(shards, run):
    estimator = SparseAutoencoder(learner="topk_ae", scale="shared", **SMALL).fit(shards)
    np.testing.assert_allclose(estimator.dictionary_, run.model.dictionary, atol=1e-4)
    rebuilt = estimator.inverse_transform(estimator.transform(X))
    expected = r2_score(X, rebuilt, multioutput="variance_weighted")
    assert estimator.score(X) == pytest.approx(expected, abs=1e-4)


_DIVIDED = """
import sys, jax, numpy as np, sae_jax
from sae_jax.engine import chunks

compiled, shapes = chunks.program_for, set()

def program_for(task, layout, varying):
    program = compiled(task, layout, varying)
    def advance(own, shared, state, number):
        kernel = state.step_state.params["decoder"]["kernel"]
        shapes.add(kernel.addressable_shards[0].data.shape)
        return program.advance(own, shared, state, number)
    return program._replace(advance=advance)

chunks.program_for = program_for
sae_jax.run("learn", sys.argv[1], out=sys.argv[2], devices=2, baseline=False, report=False,
            hidden=64, active=3, batch_size=128, iterations=600)
assert shapes == {(32, 32)}, shapes
"""


@pytest.mark.slow
def test_one_trial_is_divided_among_devices(shards, run, tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", _DIVIDED, shards, tmp_path], env=environment, check=True)
    divided = sae_jax.open_run(tmp_path)
    assert selected(divided)["val_fvu"] == pytest.approx(selected(run)["val_fvu"], rel=0.1)
    # Unit for unit, since only the order of its sums differs from one device's.
    pairs = zip(divided.model.dictionary, run.model.dictionary, strict=True)
    assert np.median([matched_cosine(a[None], b[None]) for a, b in pairs]) > 0.99


_MESSAGES = """
import math, re
import jax, numpy as np
from sae_jax.data import Source
from sae_jax.engine.programs import Layout, program_for
from sae_jax.studies.learn import plan
from sae_jax.studies.learn.study import STUDY

inputs, hidden, batch = 1152, 32768, 2048
data = STUDY.load(Source(np.random.default_rng(0).random((4000, inputs), "f4")), None)
sizes = {"hidden": hidden, "active": 32, "batch_size": batch, "iterations": 9, "devices": 4}
rows = np.zeros((3 * batch, inputs), "f4")
sample = plan.TrainingSample(rows, plan.shared_scaling(rows))
streamed = plan.StreamedRows(rows, *sample.scaling[:2])
validation = plan.ValidationRows(rows, None, np.array(1.0))
for learner in ("topk_ae", "jumprelu_ae", "matryoshka_ae"):
    s = STUDY.resolve(STUDY.settings.of(sizes | {"learner": learner}), data)
    task = plan.training_tasks(s, data)[1]
    given = [*map(np.asarray, jax.tree.leaves(task.config)), sample, streamed, validation, None]
    program, given = program_for(task, Layout(shares=4)), dict(enumerate(given))
    start = program.init.jitted.lower({}, given).compile()
    state = jax.tree.map(
        lambda leaf, place: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place),
        jax.eval_shape(program.init, {}, given)[0], start.output_shardings[0],
    )
    step = program.advance.jitted.lower({}, given, state, np.int32(0)).compile()
    lines = re.findall(r"= (.*) (?:all-[a-z-]+|collective-permute)\\(", step.as_text())
    shapes = re.findall(r"\\[([\\d,]+)\\]", " ".join(lines))
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert largest <= 4 * batch * inputs, (learner, largest)
    memory = step.memory_analysis()
    used = memory.temp_size_in_bytes + memory.argument_size_in_bytes
    assert used <= task.cost.memory, (learner, used)
"""


@pytest.mark.slow
def test_a_divided_trial_sends_a_few_batches_and_stays_within_its_plan():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", _MESSAGES], env=environment, check=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"active": 65, "hidden": 64}, "more than hidden"),
        ({"patch_size": 4}, "cuts images"),
        ({"devices": 99}, "devices that JAX sees"),
        ({"learner": "batch_topk_ae", "solver": "lbfgs"}, "cannot be trained by lbfgs"),
        ({"learner": "l1_ae", "l1": 0.5, "scan": {"active": [2, 3]}}, "No trial reads active"),
        ({"optimizer": "adma"}, "give row_adam, the name of an optimiser"),
        ({"optimizer": "lbfgs"}, "cannot take a step from a gradient alone"),
        ({"optimizer": "sgd", "beta1": 0.5}, "takes no .*beta1"),
        ({"optimizer": optax.sgd(0.1), "learning_rate": 0.5}, "takes no .*learning_rate"),
        ({"image_size": 8}, "resizes images"),
        ({"group": "speaker"}, "no column 'speaker'"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(shards, tmp_path, given, message):
    with pytest.raises(UsageError, match=message):
        sae_jax.run("learn", shards, out=tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "steps"),
    [
        (10**6, 256, 64, 1000),
        (10**5, 256, 64, 500),
        (10**6, 256, 2048, 1500),
        (10**6, 64, 2048, 4400),  # The same code is denser in fewer inputs.
        (10**5, 256, 16384, 2500),
        (2000, 256, 2048, 1000),
    ],
)
def test_training_lasts_as_long_as_the_dictionary_needs_and_the_rows_allow(
    rows, width, hidden, steps
):
    settings = LearnSettings(hidden=hidden, active=16, batch_size=1024)
    assert default_steps(settings, rows, width, are_patches=False) == steps


@pytest.mark.parametrize(("active", "k_anneal"), [(4, 2), (12, 1.33), (24, 1)])
def test_annealing_starts_no_denser_than_the_inputs_allow(rng, active, k_anneal):
    data = STUDY.load(Source(rng.normal(size=(500, 96))), None)
    given = {"active": active, "hidden": 256, "batch_size": 300}
    assert STUDY.resolve(LearnSettings.of(given), data).k_anneal == k_anneal
    assert STUDY.resolve(LearnSettings.of(given | {"k_anneal": 3}), data).k_anneal == 3


def test_a_prime_number_of_steps_still_gets_long_rounds(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert streaming_schedule(24_413, 4096, 768, 24_576).round_steps == 21
