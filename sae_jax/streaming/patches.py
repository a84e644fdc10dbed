"""Images as rows: every patch of every image."""

import dataclasses

import numpy as np

from sae_jax.streaming.rows import Matrix, Numbers


@dataclasses.dataclass(frozen=True, eq=False)
class PatchRows:
    """Of images (n, height, width, channels). Neighbouring numbers are in different images."""

    images: Matrix
    shape: tuple[int, int]

    @property
    def _windows(self) -> Matrix:
        shape = (1, *self.shape, self.images.shape[3])
        return np.lib.stride_tricks.sliding_window_view(self.images, shape)[:, :, :, 0, 0]

    def __len__(self) -> int:
        return int(np.prod(self._windows.shape[:3]))

    def take(self, numbers: Numbers) -> Matrix:
        places = np.unravel_index(numbers, self._windows.shape[:3], order="F")
        return self._windows[places].reshape(len(numbers), -1)
