"""A convolutional encoder for `correlate`, `map` and `classify`.

sae-jax correlate --plugin=experiments/plugins/convolutional.py --encoder=convolutional
"""

import flax.linen as nn
import jax

import sae_jax


class Convolutional(nn.Module):
    """3 x 3 convolutions with batch normalisation. Each after the first halves the image."""

    channels: tuple[int, ...] = sae_jax.setting((16, 32, 64), "Of each convolution.", at_least=1)

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        for depth, width in enumerate(self.channels):
            images = nn.Conv(width, (3, 3), strides=2 if depth else 1, use_bias=False)(images)
            images = nn.relu(nn.BatchNorm(not training, momentum=0.9)(images))
        return images
