"""Settings of the `features` study."""

import dataclasses

from sae_jax.models.learners import LEARNERS
from sae_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class FeaturesSettings(Settings):
    steps = {
        "Task": "seed train_size",
        "Patches": "patches patch_images patch_size grayscale normalise whiten whiten_epsilon",
        "Learning": "learner hidden solver iterations batch_size learning_rate",
        "Encoding": "stride extract_normalise encoder threshold precision",
        "Pooling": "pool pool_overlap pool_by pool_power flip",
        "Classifier": "classifier svm_c gamma landmarks folds",
    }

    learner: str = setting(
        "sparse_ae", "What learns the filters.", choices=("pixels",), among=LEARNERS
    )
    hidden: int = setting(200, "Number of filters, K.", at_least=1)
    patch_size: int | None = setting(None, "Side of a patch; auto suits the image.", at_least=1)
    stride: int | None = setting(
        None, "Step between patches; auto is 1 up to 47 pixels.", at_least=1
    )
    patches: int = setting(20_000, "Number of patches to learn from.", at_least=2)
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

    solver: str | None = setting(
        None, "Auto is lbfgs for a small sparse_ae, else adam.", choices=("lbfgs", "adam")
    )
    iterations: int | None = setting(
        None, "L-BFGS iterations, Adam steps or Lloyd passes; auto is 400, 2000 or 10.", at_least=1
    )
    batch_size: int = setting(500, "Patches in one Adam step.", at_least=2)
    learning_rate: float | None = setting(
        None, "Adam's rate; auto suits the learner.", traced=True, above=0
    )

    encoder: str = setting(
        "own", "From filter responses to features.", choices=("own", "triangle", "soft_threshold")
    )
    threshold: float = setting(0.25, "Of the soft threshold, on unit-length filters.", at_least=0)
    pool: int | None = setting(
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
        "Of extraction's products; auto is bfloat16 where the hardware gains from it.",
        choices=("full", "bfloat16"),
    )

    classifier: str = setting("linear", "Kernel of the SVM.", choices=("linear", "poly", "rbf"))
    svm_c: float | None = setting(None, "The SVM's C; auto cross-validates.", traced=True, above=0)
    gamma: float | None = setting(
        None,
        "Kernel's gamma, times the total variance; auto cross-validates.",
        traced=True,
        above=0,
    )
    landmarks: int = setting(4096, "Examples that span a kernel's features.", at_least=1)
    folds: int = setting(
        4, "Folds of cross-validation; 1 holds out a fifth once, 0 nothing.", at_least=0, at_most=20
    )
