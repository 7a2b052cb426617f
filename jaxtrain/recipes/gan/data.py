"""Square images from a folder, or generated ones."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from jaxtrain.data import scenes
from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.images import PHOTO_SIDE, PICTURE_SUFFIXES, is_image, list_pictures, read_frame
from jaxtrain.errors import UsageError, some

log = logging.getLogger(__name__)
MODES = {"rgb": "RGB", "rgba": "RGBA", "grey": "L"}
_CACHED_GB = 1.0
_LEAST_AREA, _MOST_STRETCH = 0.5, 1.02  # Of a random crop.


def image_files(folder: Path) -> tuple[Path, ...]:
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    if not (files := _really_images(tuple(list_pictures(folder)))):
        raise UsageError(f"{folder} holds no images ({', '.join(PICTURE_SUFFIXES)}), neither itself nor below.")
    return files


@lru_cache(2)  # Counting, training and evaluation each list the folder.
def _really_images(files: tuple[Path, ...]) -> tuple[Path, ...]:
    if strays := {file for file in files if not is_image(file)}:
        log.warning("Leaving out what is only named like an image: %s.", some(map(str, sorted(strays))))
    return tuple(file for file in files if file not in strays)


class Images:
    """Examples of `image`, uint8 (size, size, C). An entry is a file, or the seed of a generated image."""

    def __init__(self, data: ConfigDict, entries: Sequence[Path] | range, crop_chance: float = 0.0):
        self._entries, self._size, self._mode, self._crop_chance = entries, data.size, MODES[data.colours], crop_chance
        self._scaled = ByteCache(self._read_scaled, cache_budget(_CACHED_GB, data.workers))

    @classmethod
    def for_training(cls, data: ConfigDict) -> "Images":
        entries = (
            image_files(Path(data.root, data.train_split).expanduser()) if data.root else range(data.generated.train)
        )
        return cls(data, entries, data.crop_chance)

    @classmethod
    def for_comparison(cls, data: ConfigDict, most: int) -> "Images":
        """Evenly spread over the split. Generated ones are not among those of training."""
        if not data.root:
            return cls(data, range(data.generated.train, data.generated.train + most))
        files = image_files(Path(data.root, data.split).expanduser())
        return cls(data, [files[i] for i in np.linspace(0, len(files) - 1, min(most, len(files)), dtype=int)])

    def __len__(self) -> int:
        return len(self._entries)

    def name(self, entry: int) -> str:
        return str(self._entries[entry])

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        image = self._scaled(entry)
        extent, sides = np.array(image.size), np.full(2, self._size)
        corner = (extent - sides) // 2
        if rng.random() < self._crop_chance:
            area = rng.uniform(_LEAST_AREA * extent.prod(), self._size**2)
            sides = np.minimum(np.sqrt(area * _MOST_STRETCH ** (rng.uniform(-1, 1) * np.array([1, -1]))), extent)
            corner = rng.random(2) * (extent - sides)
        box = *corner, *np.minimum(corner + sides, extent)
        return {"image": np.atleast_3d(np.asarray(image.resize((self._size,) * 2, Image.Resampling.BILINEAR, box)))}

    def _read_scaled(self, entry: int) -> Image.Image:
        """With the size as its short side. No crop reaches beyond twice that, so neither does the long one."""
        if isinstance(origin := self._entries[entry], int):
            plain = 2 * origin % len(scenes.CLASSES)
            portrait = scenes.portrait(np.random.default_rng(origin), self._size, plain, dark=True)
            return Image.fromarray(portrait).convert(self._mode)
        image = Image.fromarray(read_frame(origin, self._mode, PHOTO_SIDE))
        extent = np.array(image.size)
        kept = np.minimum(extent, extent.min() / _LEAST_AREA)
        box = *(extent - kept) / 2, *(extent + kept) / 2
        return image.resize((kept * self._size // extent.min()).astype(int).tolist(), Image.Resampling.BILINEAR, box)
