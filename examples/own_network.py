"""An encoder and a propagation block of your own for video object segmentation, with a config key of their own.

jaxtrain --config=own_network.py --config.model.encoder_width=24
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

import jaxtrain


class Encoder(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: Array, keys: Array | None) -> list[Array]:
        """From normalised images (B, H, W, 3) to maps at strides 4, 8 and 16. `keys` (B,) are None at inference."""
        maps = [images]
        for stage in range(4):
            x = nn.Conv(self.width * (stage + 1), (3, 3), strides=2, padding=1, dtype=images.dtype)(maps[-1])
            maps.append(nn.relu(nn.BatchNorm(use_running_average=keys is None, momentum=0.9, dtype=x.dtype)(x)))
        return maps[2:]


class Block(nn.Module):
    """Reads the objects' identities from the first frame and from the previous one, by plain attention."""

    def setup(self) -> None:
        self.project = nn.Dense(32)

    def prepare(self, x: Array, keys: Array | None) -> tuple[Array, Array]:
        """From x (B, h, w, C) to what `__call__` needs, and what `make_entry` needs too."""
        return x, self.project(x).astype(x.dtype)

    def make_entry(self, query: Array, identities: Array) -> jaxtrain.Entry:
        return jaxtrain.Entry(key=query, value=identities)

    def __call__(self, x: Array, query: Array, memory: jaxtrain.Memory, keys: Array | None) -> Array:
        def read(key: Array, value: Array) -> Array:
            weights = nn.softmax(jnp.einsum("byxd,bijd->byxij", query, key) / 32**0.5, axis=(3, 4))
            return jnp.einsum("byxij,bijc->byxc", weights, value)

        first = read(memory.long.key[:, 0], memory.long.value[:, 0])
        return jnp.concatenate([x, first, read(memory.short.key, memory.short.value)], axis=-1)


def encoder(config: ConfigDict) -> nn.Module:
    return Encoder(config.model.encoder_width)


def block(config: ConfigDict) -> nn.Module:
    return Block()


def get_config(preset: str = "") -> ConfigDict:
    config = jaxtrain.load_config(f"vos:{preset}")
    config.model.update(encoder=f"{__file__}:encoder", block=f"{__file__}:block", pretrained="", wired=False)
    config.optimizer.frozen = []
    with config.unlocked():
        config.model.encoder_width = 16
    return config
