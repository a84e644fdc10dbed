import numpy as np
import pytest
from PIL import Image, ImageDraw

import sae_jax
from sae_jax.data import Source, load_labelled, read_inputs
from sae_jax.data.schemas.image import working_size
from sae_jax.studies import study_named
from sae_jax.studies.runs import expand_trials


def photograph(path, height, width, stretch=1.0, turned=False):
    """A white ellipse on black, `stretch` times as wide as it is high."""
    image, radius = Image.new("RGB", (width, height)), min(height, width) / 5
    reach = np.array([radius * stretch, radius])
    centre = np.array([width, height]) / 2
    ImageDraw.Draw(image).ellipse([*centre - reach, *centre + reach], "white")
    exif = Image.Exif()
    if turned:
        image, exif[0x0112] = image.rotate(90, expand=True), 6
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(60):
        side, is_oval = int(rng.integers(100, 200)), number % 2
        size = (4 * side // 3, side) if number % 5 == 0 else (side, 4 * side // 3)
        path = folder / ["round", "oval"][is_oval] / f"{number}.jpg"
        photograph(path, *size, 1 + is_oval / 2, turned=number % 3 > 0)
    return folder


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(3000, 4000)] * 2 + [(4000, 3000)], (55, 74)),
        ([(28, 28)] * 2 + [(300, 30)], (28, 28)),
        ([(64, 64)], (64, 64)),
        ([(32, 8192)], (16, 4096)),
        ([(1, 10_000)], (1, 10_000)),
    ],
)
def test_the_working_size_is_the_typical_one_made_small(sizes, expected):
    assert working_size(sizes) == expected


def test_mixed_sizes_keep_their_proportions(mixed):
    data = load_labelled(Source(mixed), validation=False)
    assert data.schemas[0].shape == (55, 74, 3)
    assert any("55x74" in note for note in data.description["notes"])
    bright = data.train.x[..., 0] > 128
    stretch = bright.any(axis=1).sum(axis=1) / bright.any(axis=2).sum(axis=1)
    np.testing.assert_allclose(stretch, np.array([1.5, 1])[data.train.y], rtol=0.12)
    again = read_inputs(str(mixed), data.schemas[0])
    np.testing.assert_array_equal(again.x[again.files.index(data.train.ids[0])], data.train.x[0])


@pytest.mark.parametrize(
    ("flags", "side"), [({}, 64), ({"stride": 8}, 64), ({"image_size": 20}, 20)]
)
@pytest.mark.slow
def test_large_arrays_shrink_unless_a_size_is_given(study, rng, flags, side):
    x, y = rng.integers(0, 128, (40, 96, 96), dtype=np.uint8), np.arange(40) % 2
    x[y == 1, :48] += 100
    settings = {"learner": "pixels", "svm_c": 1.0, "folds": 0, "test_folds": 1}
    model = sae_jax.load(study("features", (x, y), **settings | flags).folder)
    assert model.schema().shape == (side, side, 1)
    if side > 20:
        np.testing.assert_array_equal(model.predict(x), y)


@pytest.mark.slow
def test_photographs_get_the_recipe_for_photographs(study, mixed):
    run = study("features", mixed, test_folds=1)
    assert run.results[0]["name"] == "photos"
    assert run.results[0]["test_accuracy"] > 0.9


@pytest.mark.parametrize(
    "given", [{"hidden": (4, 8)}, {"hidden": (4, 8, 8)}, {"hidden": 64}, {"patch_size": 3}]
)
def test_a_setting_changes_only_itself_in_the_recipe_for_photographs(mixed, given):
    study = study_named("features")
    data = study.load(Source(mixed), 1, given)
    (asked,) = expand_trials(study, given, study.default_preset(data))
    resolved = study.resolve(asked.settings, data)
    assert data.schemas[0].shape == (55, 74, 3)
    assert (resolved.learner, resolved.encoder) == ("l1_ae", "soft_threshold")
    assert {name: getattr(resolved, name) for name in given} == given
