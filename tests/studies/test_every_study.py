"""What all four studies promise."""

import jax
import numpy as np
import pytest

import sae_jax
from sae_jax.data import Source
from sae_jax.engine.programs import Layout, arguments, program_for
from sae_jax.engine.scheduler import Scheduler
from sae_jax.engine.tasks import walk
from sae_jax.models import extraction
from sae_jax.ops import compiler
from sae_jax.studies import STUDIES, runner
from sae_jax.studies.features.filters import extractor_of

ONE_STEP = "--epochs=1 --batch_size=2000 --optimizer=sgd --schedule=constant"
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
        "ridge=1e-4,1e-3,0.1",
        "deep_cca",
    ),
    "map": ("--layers=17", ONE_STEP, "--epochs=5", "l2=0,1e-5,1e-4", "fit_network"),
}


@pytest.mark.parametrize("study", SMALL)
def test_a_scanned_trial_equals_that_trial_alone(run, study, compilations):
    flags, one_step, longer, scan, stage = SMALL[study]
    middle = f"--{scan.partition('=')[0]}={scan.split(',')[1]} --seed=1"
    scans = f"--scan={scan} --scan=seed=0,1"

    scanned = run(f"{study} {flags} {one_step} {scans} --chunk=4", "scanned")
    assert sum(f"{stage}_advance" in name for name in compilations) == 1
    mine, alone = scanned.weights(3), run(f"{study} {flags} {one_step} {middle}", "alone").weights()
    # An SVM stops at its tolerance and CCA's signs are arbitrary, so compare what took the step.
    for name in (name for name in mine if name.endswith(("kernel", "bias"))):
        np.testing.assert_allclose(mine[name], alone[name], atol=1e-5)

    score = f"test_{STUDIES[study].metric}"
    expected = run(f"{study} {flags} {longer} {middle}", "single").column(score)[0]
    assert run(f"{study} {flags} {longer} {scans}", "looped").column(score)[3] == pytest.approx(
        expected, rel=1e-6
    )
    wide = run(f"{study} {flags} {longer} {scans} --chunk=4", "wide")
    assert wide.column(score)[3] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("study", SMALL)
def test_a_saved_model_repeats_its_run(run, execute, study, digits, save, tmp_path, capsys):
    (x, y), (flags, _, longer, *_) = digits, SMALL[study]
    data = save(
        "data",
        x_train=x[:1438],
        y_train=y[:1438] * 7 - 20,
        x_test=x[1438:],
        y_test=y[1438:] * 7 - 20,
    )
    finished = run(f"{study} {flags} {longer} --data={data}")
    assert execute(f"apply {finished.path}/models/best {data} {tmp_path}/out.npz") == 0
    applied, model = np.load(tmp_path / "out.npz"), sae_jax.load(finished.path / "models/0")
    name = "features" if study == "correlate" else "predictions"
    np.testing.assert_array_equal(applied[name][1438:], finished.predictions(name=name))
    one = x[-1:] if model.classes else x[-1:, :, :4]
    np.testing.assert_array_equal(model.features(one), applied["features"][-1:])
    assert len(model.features(one[:0])) == 0
    with pytest.raises(sae_jax.UsageError, match=r"shape \(n, 8, \d, 1\).*\(2, 5, 5\)"):
        model.features(np.zeros((2, 5, 5), np.uint8))
    with pytest.raises(sae_jax.UsageError, match="bytes"):
        model.features(one / 255)
    assert execute(f"apply {finished.path} {data} {data}") == 2
    assert "holds other data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("study", "preset"), [(name, p) for name, study in STUDIES.items() for p in study.presets]
)
def test_every_preset_fits_its_data(study, preset, save, rng):
    shape = (32, 32, 3) if study == "features" else (28, 28)
    x = np.zeros((25_000 if preset.startswith("ramesh") else 2000, *shape), np.uint8)
    data = STUDIES[study].recipe.load(Source(str(save("data", x=x, y=np.arange(len(x)) % 10))))
    for trial in STUDIES[study].trials(preset, [], {}):
        _, plan = runner.checked_plan(STUDIES[study], trial.settings, data, memory=16e9)
        assert sum(task.flops for task in walk(plan.values())) > 0


TINY = {"layers": (6, 5), "epochs": 1}
FEW = {"hidden": 4, "patches": 100, "iterations": 2, "svm_c": 0.1}
LOWERED = [
    ("features", FEW | {"classifier": "rbf", "gamma": 1.0, "landmarks": 20}),
    ("features", FEW | {"learner": "topk_ae", "active": 2}),
    ("features", FEW | {"learner": "kmeans", "encoder": "triangle"}),
    ("classify", TINY | {"pretrain_epochs": 1, "beta": 0.1, "dropout": 0.1}),
    ("classify", TINY | {"method": "ladder", "labelled": 50}),
    ("correlate", {"method": "cca"}),
    ("correlate", {"method": "kcca", "landmarks": 40}),
    ("correlate", TINY | {"solver": "lbfgs", "objective": "sum", "components": 3}),
    ("correlate", TINY | {"method": "correlated_ae", "components": 3, "warp": 0.5}),
    ("map", {"method": "mean"}),
    ("map", {"method": "kernel_ridge", "gamma": 1.0, "landmarks": 40}),
    ("map", TINY | {"method": "correlated_ae", "pretrain_epochs": 1, "correlation_steps": 2}),
]


@pytest.mark.parametrize(("study", "changes"), LOWERED)
def test_every_stage_lowers_for_cuda_and_tpu(study, changes, monkeypatch):
    recipe = STUDIES[study].recipe
    data = recipe.load(Source())
    settings = recipe.resolve(STUDIES[study].settings(**changes), data)
    results = {}

    def export(function, *inputs):
        exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*inputs)
        assert exported.platforms == ("cuda", "tpu")
        assert "callback" not in exported.mlir_module()

    for task in walk(recipe.plan(settings, data).values()):
        if task.stage.name.startswith("extract"):
            weights, images = results[task.inputs[0].key]["weights"], data.train.x[:1024]
            with monkeypatch.context() as patch:
                patch.setattr(jax, "default_backend", lambda: "gpu")
                assert not compiler.on_cpu()
                block = extraction.extract_block.__wrapped__
                export(
                    lambda w, x, block=block: block(extractor_of(settings), w, x), weights, images
                )
            x = np.zeros((200, 16), np.float32)
            results[task.key] = recipe.classifier.labelled_features(x, data.train.y[:200], {})
        elif task.stage.on_host:
            results[task.key] = next(iter(Scheduler([{"it": task}], data=data))).results["it"]
        else:
            program = program_for(task, Layout(lanes=3))

            def whole(shared, program=program):
                state, _ = program.init.__wrapped__({}, shared)
                state, _ = program.advance.__wrapped__({}, shared, state, np.int32(0))
                return program.finish.__wrapped__({}, shared, state)

            given = arguments(task, lambda parent: results[parent.key])
            with monkeypatch.context() as patch:
                patch.setattr(jax, "default_backend", lambda: "gpu")
                export(lambda shared, whole=whole: jax.tree.leaves(whole(shared)), given)
                shapes = jax.eval_shape(whole, given)
            results[task.key] = jax.tree.map(lambda s: np.zeros(s.shape[1:], s.dtype), shapes)
