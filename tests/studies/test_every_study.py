"""What all studies promise."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sae_jax
from sae_jax.data import Source
from sae_jax.engine.programs import Layout, arguments, program_for
from sae_jax.engine.progress import Progress
from sae_jax.engine.saved_parts import SavedParts
from sae_jax.engine.tasks import BatchSource, walk
from sae_jax.kernels import compiler
from sae_jax.storage.stages import MemoryStore
from sae_jax.studies import SUMMARIES, jobs, study_named
from sae_jax.studies.runs import expand_trials

ONE_STEP = "--epochs=1 --batch_size=2000 --optimizer=sgd --schedule=constant --learning_rate=0.1"
SMALL = {
    "features": (
        "--hidden=9 --patches=500 --svm_c=0.1 --folds=1",
        "--iterations=1",
        "--iterations=20",
        "rho=0.02,0.05,0.1",
        "learn_filters",
    ),
    "classify": (
        "--layers=17 --method=mlp",
        ONE_STEP,
        "--epochs=5",
        "dropout=0,0.1,0.2",
        "fine_tune",
    ),
    "correlate": (
        "--layers=17 --components=4",
        ONE_STEP,
        "--epochs=5",
        "ridge=1e-4,1e-2,0.1",
        "deep_cca",
    ),
    "map": ("--layers=17", ONE_STEP, "--epochs=5", "l2=0,0.01,0.1", "fit_network"),
}


@pytest.mark.parametrize("study", SMALL)
@pytest.mark.slow
def test_a_scanned_trial_equals_that_trial_alone(run, study, compilations):
    flags, one_step, longer, scan, stage = SMALL[study]
    middle = f"--{scan.partition('=')[0]}={scan.split(',')[1]} --seed=1"
    scans = f"--scan={scan} --scan=seed=0,1"

    scanned = run(f"{study} {flags} {one_step} {scans} --chunk=4", "scanned")
    assert sum(f"{stage}_advance" in name for name in compilations) == 1
    mine, alone = scanned.weights(3), run(f"{study} {flags} {one_step} {middle}", "alone").weights()
    # An SVM stops at its tolerance and CCA's signs are arbitrary, so compare what took the step.
    stepped = [name for name in mine if name.endswith(("kernel", "bias"))]
    for name in stepped:
        np.testing.assert_allclose(mine[name], alone[name], atol=1e-5)
    for neighbour in map(scanned.weights, (1, 5)):  # The wrong lane would not have passed.
        assert max(np.abs(neighbour[name] - alone[name]).max() for name in stepped) > 1e-4

    score = f"test_{study_named(study).metric.name}"
    expected = run(f"{study} {flags} {longer} {middle}", "single").column(score)[0]
    looped = run(f"{study} {flags} {longer} {scans}", "looped")
    assert looped.column(score)[3] == pytest.approx(expected, rel=1e-6)
    wide = run(f"{study} {flags} {longer} {scans} --chunk=4", "wide")
    assert wide.column(score)[3] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("study", SMALL)
def test_a_saved_model_repeats_its_run(run, execute, study, digits, save, tmp_path):
    (x, y), (flags, _, longer, *_) = digits, SMALL[study]
    y = y.astype(str)
    data = save("data", x_train=x[:1438], y_train=y[:1438], x_test=x[1438:], y_test=y[1438:])
    finished = run(f"{study} {flags} {longer} --data={data}")
    assert execute(f"apply {finished.path}/models/best {data} {tmp_path}/out.npz") == 0
    applied, model = np.load(tmp_path / "out.npz"), sae_jax.load(finished.path / "models/0")
    name = "predictions" if model.predicts else "features"
    np.testing.assert_array_equal(applied[name][1438:], finished.predictions(name=name))
    np.testing.assert_array_equal(applied["ids"][1438:], finished.predictions(name="ids"))
    few = x[-3:] if model.classes else x[-3:, :, :4]
    np.testing.assert_array_equal(model.features(few), applied["features"][-3:])
    assert len(model.features(few[:0])) == 0
    with pytest.raises(sae_jax.UsageError, match=r"shape \(n, 8, \d, 1\).*\(2, 5, 5"):
        model.features(np.zeros((2, 5, 5), np.uint8))
    with pytest.raises(sae_jax.UsageError, match="bytes"):
        model.features(few / 255)

    floats = jnp.asarray(few, float)
    for encode in (jax.jit(model.encode), jax.jit(jax.vmap(model.encode))):
        np.testing.assert_allclose(encode(floats), applied["features"][-3:], rtol=1e-3, atol=1e-3)
    gradient = jax.jit(jax.grad(lambda x: model.encode(x).sum()))(floats)
    assert np.isfinite(gradient).all()
    assert np.abs(gradient).max() > 0


@pytest.mark.parametrize("name", SUMMARIES)
def test_every_preset_fits_its_data(name, rng):
    study, shape = study_named(name), (32, 32, 3) if name == "features" else (28, 28)
    x = np.zeros((26_000 if name == "features" else 2000, *shape), np.uint8)
    x[:, 0, :8] = rng.integers(256, size=x[:, 0, :8].shape)
    data = study.load(Source((x, np.arange(len(x)) % 10)), 1)
    for preset in study.presets:
        for asked in expand_trials(study, {}, preset):
            assert jobs.plan_trial(study, asked, data, jobs.Memory(16e9, 16e9)).plan


@pytest.mark.parametrize(
    ("study", "settings"),
    [
        ("classify", {"method": "mlp", "layers": 300, "epochs": 1, "batch_size": 1151}),
        ("map", {"layers": 300, "epochs": 1, "batch_size": 1151}),
        ("correlate", {"layers": 300, "epochs": 1, "batch_size": 1151, "components": 4}),
        ("features", {"hidden": 300, "solver": "adam", "iterations": 1}),
    ],
)
def test_the_estimate_of_one_step_is_near_the_compilers(study, settings):
    for task, inputs in _device_tasks(study, settings):
        if task.stage.name != "fit_svm":
            program, given = program_for(task, Layout()), arguments(task, inputs)
            state, _ = jax.eval_shape(program.init.jitted.__wrapped__, {}, given)
            counted = program.advance.jitted.lower({}, given, state, np.int32(0)).cost_analysis()[
                "flops"
            ]
            assert 1 / 4 < task.cost.flops / counted < 4
            return
    pytest.fail("no stage was compared")


def _device_tasks(name, changes):
    """Each device task of a trial with its inputs, which are blank where a device made them."""
    study = study_named(name)
    data = study.load(Source(), 1)
    final = study.plan(study.resolve(study.settings.of(changes), data), data)
    results, progress = {}, Progress()
    progress.begin([*walk([final])])

    def read(task):
        if task.key not in results and task.stage.on_host:
            inputs = map(read, task.inputs)
            saved_parts = SavedParts(task, MemoryStore(), progress, 60)
            report = saved_parts if task.stage.is_resumable else saved_parts.report
            result = task.stage.function(task.config, report, *inputs)
            results[task.key] = result.read(0) if isinstance(result, BatchSource) else result
        elif task.key not in results:
            shapes = jax.eval_shape(_whole(task, Layout()), arguments(task, read))
            results[task.key] = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes)
        return results[task.key]

    return [(task, read) for task in walk([final]) if not task.stage.on_host]


def _whole(task, layout):
    program = program_for(task, layout)

    def whole(shared):
        state, _ = program.init.jitted.__wrapped__({}, shared)
        state, _ = program.advance.jitted.__wrapped__({}, shared, state, np.int32(0))
        return program.finish.jitted.__wrapped__({}, shared, state)

    return whole


def _assert_lowers(function, given, monkeypatch):
    """Lowering raises for a primitive with no rule there, such as one that only a CPU has."""
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        assert not compiler.on_cpu()
        leaves, structure = jax.tree.flatten(given)
        flat = jax.jit(lambda leaves: jax.tree.leaves(function(structure.unflatten(leaves))))
        module = jax.export.export(flat, platforms=["cuda", "tpu"])(leaves).mlir_module()
    assert "callback" not in module
    assert "lapack" not in module
    return module


def test_that_check_fails_what_only_a_cpu_can_run(monkeypatch):
    with pytest.raises(NotImplementedError):
        _assert_lowers(jax.scipy.linalg.schur, jnp.eye(3), monkeypatch)


TINY = {"layers": (6, 5), "epochs": 1}
FEW = {"hidden": 4, "patches": 100, "iterations": 2, "svm_c": 0.1}
LOWERED = [
    ("features", FEW | {"classifier": "rbf", "gamma": 1.0, "landmarks": 20}),
    ("features", FEW | {"learner": "topk_ae", "active": 2, "hidden": (4, 4)}),
    ("features", FEW | {"learner": "kmeans", "classifier": "poly", "gamma": 1.0}),
    ("classify", TINY | {"pretrain_epochs": 1, "beta": 0.1, "dropout": 0.1}),
    ("classify", TINY | {"method": "ladder", "labelled": 50}),
    ("correlate", TINY | {"solver": "lbfgs", "objective": "sum", "components": 3}),
    ("correlate", TINY | {"method": "correlated_ae", "components": 3, "warp": 0.5}),
    ("map", {"method": "mean"}),
    ("map", TINY | {"method": "correlated_ae", "pretrain_epochs": 1, "correlation_steps": 2}),
]


@pytest.mark.parametrize(("study", "changes"), LOWERED)
@pytest.mark.slow
def test_every_stage_lowers_for_cuda_and_tpu(study, changes, monkeypatch):
    tasks = _device_tasks(study, changes)
    assert tasks
    for task, read in tasks:
        module = _assert_lowers(_whole(task, Layout(lanes=3)), arguments(task, read), monkeypatch)
        assert _largest_serial_scatter(module) <= 64, task.stage.name


def _largest_serial_scatter(module):
    """A GPU that must repeat its results makes one update at a time, unless they are unique
    or add integers, whose sum is the same in any order."""
    counts = []
    for scatter in module.split('"stablehlo.scatter"')[1:]:
        about, shape = re.match(r"(?s)(.*?)\}\) : \(.*?, tensor<(.*?)x?i\d+>", scatter).groups()
        adds_integers = re.search(r"stablehlo.add .*: tensor<i32>", about)
        if "unique_indices = true" not in about and not adds_integers:
            counts.append(math.prod(map(int, shape.split("x")[:-1])))
    return max(counts, default=0)


def test_that_check_finds_the_gradient_of_a_gather(monkeypatch):
    gradient = jax.grad(lambda x: x[np.zeros((30, 7), int)].sum())
    assert _largest_serial_scatter(_assert_lowers(gradient, jnp.ones(3), monkeypatch)) == 210


@pytest.mark.parametrize("learner", [*study_named("learn").presets["learners"].trials])
@pytest.mark.slow
def test_learn_lowers_with_no_serial_scatter(learner, monkeypatch):
    for task, read in _device_tasks("learn", {"learner": learner, "hidden": 2048, "iterations": 2}):
        module = _assert_lowers(_whole(task, Layout(lanes=3)), arguments(task, read), monkeypatch)
        assert _largest_serial_scatter(module) <= 3
        # XLA sorts for a top_k of so many slots, so none may span the dictionary.
        assert not re.search(r"top_?k.*k = \d\d.*x2048x", module)


@pytest.mark.parametrize("encoder", ["own", "triangle", "soft_threshold"])
@pytest.mark.slow
def test_extraction_lowers_for_cuda_and_tpu(study, encoder, monkeypatch):
    layers = {"hidden": (4, 4)} if encoder == "soft_threshold" else {}
    model = study("features", **FEW | layers, encoder=encoder, folds=0).model
    _assert_lowers(model.encode, jnp.zeros((64, 8, 8, 1)), monkeypatch)
