"""Settings and presets of the `features` study."""

import dataclasses
import functools
from typing import NamedTuple, Self

from sae_jax.models.learners import LEARNERS
from sae_jax.settings import Settings, setting
from sae_jax.studies.presets import Preset

_OF_MAPS = ("map_size", "map_channels", "map_directions")
"""The first value of each of these belongs to the second layer."""
_PER_LAYER = ("patches", "solver", "iterations", "learning_rate", "threshold", "pool", *_OF_MAPS)


class LayerSettings(NamedTuple):
    """The per-layer settings of one resolved layer."""

    hidden: int
    patches: int
    threshold: float
    pool: int
    map_size: int
    map_channels: int
    map_directions: int


@dataclasses.dataclass(frozen=True)
class FeaturesSettings(Settings):
    steps = {
        "Task": "seed train_size",
        "Patches": "patches patch_images patch_size grayscale normalise whiten whiten_epsilon",
        "Learning": "learner hidden solver iterations batch_size learning_rate",
        "Encoding": "stride extract_normalise encoder threshold precision",
        "Pooling": "pool pool_overlap pool_by pool_power flip",
        "Later layers": "map_size map_channels map_patch_size map_directions map_whiten",
        "Classifier": "classifier svm_c gamma landmarks folds",
    }

    learner: str = setting(
        "sparse_ae", "What learns the filters.", choices=("pixels",), among=LEARNERS
    )
    hidden: int | tuple[int, ...] = setting(
        200, "Number of filters, K; 256:1024 gives two layers.", at_least=1
    )
    patch_size: int | None = setting(None, "Side of a patch; auto suits the image.", at_least=1)
    stride: int | None = setting(
        None, "Step between patches; auto is 1 up to 47 pixels.", at_least=1
    )
    patches: int | tuple[int, ...] = setting(20_000, "Number of patches to learn from.", at_least=2)
    patch_images: int | None = setting(None, "Take patches from the first N images.", at_least=1)
    grayscale: bool = setting(False, "Convert colour to gray first.")
    normalise: str = setting(
        "standardise",
        "How each patch's contrast is set once its mean is gone.",
        choices=("standardise", "keep_mean", "clip", "clip_each", "centre", "none"),
    )
    extract_normalise: str = setting(
        "same", "At extraction: as in training, or by each patch.", choices=("same", "clip_each")
    )
    whiten: str = setting("zca", "Whitening of the patches.", choices=("none", "pca", "zca"))
    whiten_epsilon: float | None = setting(
        None, "Added to each variance; auto is 0.1 for standardised patches, else 1e-5.", above=0
    )

    solver: str | tuple[str, ...] | None = setting(
        None, "Auto is lbfgs for a small sparse_ae, else adam.", choices=("lbfgs", "adam")
    )
    iterations: int | tuple[int, ...] | None = setting(
        None, "L-BFGS iterations, Adam steps or Lloyd passes; auto is 400, 2000 or 10.", at_least=0
    )
    batch_size: int = setting(500, "Patches in one Adam step.", at_least=2)
    learning_rate: float | tuple[float, ...] | None = setting(
        None, "Adam's rate; auto suits the learner.", traced=True, above=0
    )

    encoder: str = setting(
        "own", "From filter responses to features.", choices=("own", "triangle", "soft_threshold")
    )
    threshold: float | tuple[float, ...] = setting(
        0.25,
        "The soft threshold, for unit-length filters; in later layers, in standard deviations.",
        at_least=0,
    )
    pool: int | tuple[int, ...] | None = setting(
        None, "Pool over a grid of N by N regions; auto is 2.", at_least=1, at_most=8
    )
    pool_overlap: float = setting(
        0.0, "Share of a region inside the next; widens a gaussian.", at_least=0, below=1
    )
    pool_by: str = setting("sum", "How a region is pooled.", choices=("sum", "max", "gaussian"))
    pool_power: float = setting(1.0, "Power applied after pooling.", above=0)
    flip: bool = setting(False, "Average the features of each image and its mirror image.")
    precision: str | None = setting(
        None,
        "Precision of extraction; auto is bfloat16 where the hardware gains from it.",
        choices=("full", "bfloat16"),
    )

    map_size: int | tuple[int, ...] | None = setting(
        None, "Side of the maps that a later layer reads; auto is half, up to 12.", at_least=1
    )
    map_channels: int | tuple[int, ...] | None = setting(
        None, "Principal channels kept of those maps; auto is a quarter of K below.", at_least=1
    )
    map_patch_size: int = setting(3, "Side of a patch of those maps.", at_least=1)
    map_directions: int | tuple[int, ...] | None = setting(
        None, "Principal directions kept of such a patch; auto is four a channel.", at_least=1
    )
    map_whiten: float = setting(
        0.35, "Divide each direction by its variance to this power.", at_least=0, at_most=0.5
    )

    classifier: str = setting("linear", "Kernel of the SVM.", choices=("linear", "poly", "rbf"))
    svm_c: float | None = setting(None, "The SVM's C; auto cross-validates.", traced=True, above=0)
    gamma: float | None = setting(
        None,
        "Kernel's gamma, times the total variance; auto cross-validates.",
        traced=True,
        above=0,
    )
    landmarks: int | None = setting(
        None, "Examples that span a kernel; auto is all up to 25,000, else 4,096.", at_least=1
    )
    folds: int = setting(
        4, "Folds of cross-validation; 1 holds out a fifth once, 0 nothing.", at_least=0, at_most=20
    )

    @functools.cached_property
    def layers(self) -> list[Self]:
        """Return the settings of each layer alone. A single value serves all layers."""
        each = self.hidden if isinstance(self.hidden, tuple) else (self.hidden,)
        return [
            self.replace(hidden=hidden, **{name: self._value(name, i) for name in _PER_LAYER})
            for i, hidden in enumerate(each)
        ]

    def _value(self, name: str, layer: int) -> object:
        value, place = getattr(self, name), layer - (name in _OF_MAPS)
        return value[min(max(place, 0), len(value) - 1)] if isinstance(value, tuple) else value

    def with_layers(self, layers: list[Self]) -> Self:
        """Join the settings of single layers. This undoes `layers`."""
        joined: dict[str, object] = {"hidden": self.hidden}
        for name in _PER_LAYER:
            values = [getattr(layer, name) for layer in layers[name in _OF_MAPS :]]
            joined[name] = values if len(set(values)) > 1 else (values or [getattr(self, name)])[0]
        return layers[0].replace(**joined)

    @property
    def scalars(self) -> LayerSettings:
        """Read one of `layers` with plain types, since none of its values is a tuple or auto."""
        return LayerSettings(*(getattr(self, name) for name in LayerSettings._fields))


_RAMESH = {
    "train_size": 20_000,
    "grayscale": True,
    "patch_size": 8,
    "stride": 1,
    "patches": 20_000,
    "patch_images": 5_000,
    "normalise": "clip",
    "whiten": "none",
    "hidden": 200,
    "rho": 0.01,
    "weight_decay": 1e-5,
    "beta": 3.0,
    "solver": "lbfgs",
}
_COATES = {"patch_size": 6, "stride": 1, "patches": 400_000, "hidden": 1600, "folds": 1}
_IMPROVED = _COATES | {
    "patch_size": 5,
    "normalise": "keep_mean",
    "learner": "l1_ae",
    "l1": 1.3,
    "encoder": "soft_threshold",
    "threshold": 0.5,
    "pool": 3,
    "pool_by": "gaussian",
    "pool_overlap": 0.55,
    "pool_power": 0.5,
}
_LAYERS = _IMPROVED | {
    "l1": 0.9,
    "pool": (3, 2),
    "map_size": 10,
    "map_whiten": 0.3,
}
_PHOTOS = _LAYERS | {
    "hidden": (128, 512),
    "patches": (50_000, 15_000),
    "iterations": (400, 150),
    "map_directions": 128,
    "folds": 4,
}
_FAST = _LAYERS | {
    "hidden": (160, 768),
    "patches": (100_000, 40_000),
    "iterations": (600, 300),
    "map_size": 8,
    "map_channels": 48,
    "map_directions": 160,
    "flip": True,
    "svm_c": 4e-4,
}
_BEST = _LAYERS | {
    "hidden": (512, 8192),
    "patches": (400_000, 200_000),
    "iterations": (2000, 600),
    "map_directions": 384,
    "flip": True,
}
_LARGEST = _BEST | {
    "hidden": (1024, 16_384),
    "iterations": 2000,
    "pool": 3,
    "map_size": 14,
    "map_directions": 1024,
}

PRESETS = {
    "ramesh": Preset("Ramesh (2014), as described", "55.1% on CIFAR-10", "43 s", _RAMESH),
    "ramesh_appendix": Preset(
        "Ramesh (2014), as its printed code has it",
        "37.0% on CIFAR-10",
        "29 s",
        _RAMESH | {"patches": 10_000, "stride": 8, "extract_normalise": "clip_each"},
    ),
    "coates": Preset(
        "Coates, Ng and Lee (2011)",
        "73.4% and 77.3% on CIFAR-10",
        "14 min on one core",
        _COATES | {"svm_c": 0.002},
        {
            "sparse_ae": {"rho": 0.01, "beta": 1.0, "weight_decay": 0.001, "iterations": 6000},
            "kmeans": {"learner": "kmeans", "encoder": "triangle", "iterations": 50},
        },
    ),
    "improved": Preset(
        "One layer of autoencoder filters with a soft threshold",
        "81.5% on CIFAR-10",
        "5 min",
        _IMPROVED,
    ),
    "plain": Preset(
        "One layer of sparse_ae filters: the defaults for small images",
        "99.4% on digits",
        "25 s on one core",
        {},
    ),
    "photos": Preset(
        "Two small layers; the default from 48 pixels up",
        "57.5% on 600 enlarged CIFAR-10 images",
        "23 s",
        _PHOTOS,
    ),
    "fast": Preset("Two layers of autoencoder filters, fast", "84.5% on CIFAR-10", "2 min", _FAST),
    "best": Preset("The same with 512 and 8,192 filters", "87.6% on CIFAR-10", "24 min", _BEST),
    "largest": Preset(
        "The same with 1,024 and 16,384", "not measured", "needs an accelerator", _LARGEST
    ),
}
