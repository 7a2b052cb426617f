"""Square training images, from a folder or generated."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from jaxtrain.data import scenes
from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.images import PHOTO_SIDE, PICTURE_SUFFIXES, is_image, list_pictures, read_frame
from jaxtrain.errors import UsageError, join_first_few

log = logging.getLogger(__name__)
PIL_MODES = {"rgb": "RGB", "rgba": "RGBA", "grey": "L"}  # By `data.colours`.
_CACHED_GB = 1.0
_MIN_CROP_AREA = 0.5  # A random crop covers at least this fraction of the image.
_MAX_CROP_ASPECT = 1.02


def list_image_files(folder: Path) -> tuple[Path, ...]:
    """Returns the images in a folder and its subfolders, and refuses a folder that has none."""
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    files = _drop_non_images(tuple(list_pictures(folder)))
    if not files:
        raise UsageError(f"{folder} holds no images ({', '.join(PICTURE_SUFFIXES)}), neither itself nor below.")
    return files


@lru_cache(2)  # Counting, training and evaluation each list the folder, and one check and one warning are enough.
def _drop_non_images(files: tuple[Path, ...]) -> tuple[Path, ...]:
    non_images = {file for file in files if not is_image(file)}
    if non_images:
        log.warning("Leaving out what is only named like an image: %s.", join_first_few(map(str, sorted(non_images))))
    return tuple(file for file in files if file not in non_images)


class SquareImages:
    """A `Source` of `image`, uint8 (size, size, C). Each origin is a file, or the seed of a generated image."""

    def __init__(self, data: ConfigDict, origins: Sequence[Path] | range, crop_chance: float = 0.0):
        self._origins = origins
        self._size = data.size
        self._mode = PIL_MODES[data.colours]
        self._crop_chance = crop_chance
        self._read_cached = ByteCache(self._read_resized, cache_budget(_CACHED_GB))

    @classmethod
    def for_training(cls, data: ConfigDict) -> Self:
        if not data.root:
            return cls(data, range(data.generated.train), data.crop_chance)
        return cls(data, list_image_files(Path(data.root, data.train_split).expanduser()), data.crop_chance)

    @classmethod
    def for_evaluation(cls, data: ConfigDict, max_count: int) -> Self:
        """Returns images spread evenly over `data.split`, or generated ones that training does not see."""
        if not data.root:
            return cls(data, range(data.generated.train, data.generated.train + max_count))
        files = list_image_files(Path(data.root, data.split).expanduser())
        indices = np.linspace(0, len(files) - 1, min(max_count, len(files)), dtype=int)
        return cls(data, [files[index] for index in indices])

    def __len__(self) -> int:
        return len(self._origins)

    def name(self, entry: int) -> str:
        return str(self._origins[entry])

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        image = self._read_cached(entry)
        box = self._draw_crop_box(np.array(image.size), rng)
        crop = image.resize((self._size, self._size), Image.Resampling.BILINEAR, box)
        return {"image": np.atleast_3d(np.asarray(crop))}

    def _draw_crop_box(self, image_sides: np.ndarray, rng: np.random.Generator) -> tuple[float, float, float, float]:
        """Returns (left, top, right, bottom) of a random resized crop, or else of the centre crop."""
        if rng.random() < self._crop_chance:
            area = rng.uniform(_MIN_CROP_AREA * image_sides.prod(), self._size**2)
            stretch = _MAX_CROP_ASPECT ** (rng.uniform(-1, 1) * np.array([1, -1]))
            crop_sides = np.minimum(np.sqrt(area * stretch), image_sides)
            corner = rng.random(2) * (image_sides - crop_sides)
        else:
            crop_sides = np.full(2, self._size)
            corner = (image_sides - crop_sides) // 2
        left, top = corner
        right, bottom = np.minimum(corner + crop_sides, image_sides)
        return left, top, right, bottom

    def _read_resized(self, entry: int) -> Image.Image:
        """Reads an image and resizes its short side to `data.size`."""
        origin = self._origins[entry]
        if isinstance(origin, int):
            label = 2 * origin % len(scenes.CLASSES)  # The even classes are the shapes without stripes.
            portrait = scenes.classification_image(np.random.default_rng(origin), self._size, label, dark=True)
            return Image.fromarray(portrait).convert(self._mode)
        image = Image.fromarray(read_frame(origin, self._mode, PHOTO_SIDE))
        sides = np.array(image.size)
        # The long side is cut to twice the short one, so that a square crop can cover `_MIN_CROP_AREA` of the image.
        kept_sides = np.minimum(sides, sides.min() / _MIN_CROP_AREA)
        left, top = (sides - kept_sides) / 2
        right, bottom = (sides + kept_sides) / 2
        new_sides = (kept_sides * self._size // sides.min()).astype(int).tolist()
        return image.resize(new_sides, Image.Resampling.BILINEAR, (left, top, right, bottom))
