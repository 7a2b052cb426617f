"""Which poor scan goes with which sharp one, and which pairs make a split."""

import logging
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config import with_overrides
from jaxtrain.data.images import PICTURE_SUFFIXES, list_pictures
from jaxtrain.data.scenes import Scene
from jaxtrain.errors import NothingToScore, UsageError, some
from jaxtrain.recipes.superres.degrade import degraded
from jaxtrain.recipes.superres.scans import SUFFIXES, Scan, as_volume, of_pixels, read_scan

log = logging.getLogger(__name__)
SPLITS = ("train", "val", "test", "all")
_VERSION = re.compile(r"(?<=_[Vv])[01](?!\d)(?=[^/]*$)")
_SUFFIX = re.compile(r"(\.nii)?\.\w+$", re.IGNORECASE)


class Pair(NamedTuple):
    name: str  # The input's path inside `data.root`, or the target's if the input is made from it.
    target: Path | int  # A file, or the seed of a generated image.
    input: Path | None = None

    def read(self, config: ConfigDict) -> tuple[Scan, np.ndarray]:
        """The input, and the target's slices."""
        data = config.data
        if isinstance(self.target, int):
            scene = Scene([self.target], (data.generated.size,) * 2, (4, 6))
            target = of_pixels(scene.render(0)[0], data.channels)
        else:
            target = read_scan(self.target, data)
        if not self.input:
            if config.degrade.along == "slices" and len(target.slices) == 1:
                raise UsageError(f"degrade.along=slices needs volumes, and {self.name} has one slice.")
            rng = np.random.default_rng(zlib.crc32(self.name.encode(errors="replace")))
            return target._replace(slices=degraded(target.slices, config.degrade, rng)), target.slices
        scan = read_scan(self.input, data)
        require_same_shape(self.input, scan.slices, self.target, target.slices)
        return scan, target.slices

    def packed_name(self, version: int) -> str:
        stem = _VERSION.sub(str(version), _SUFFIX.sub("", self.name)) if self.input else f"{self.name}_V{version}"
        return f"{stem}.npy"


def require_same_shape(name: object, slices: np.ndarray, target_name: object, target: np.ndarray) -> None:
    if slices.shape != target.shape:
        raise UsageError(
            f"{name} has {slices.shape} slices, rows, columns and channels, but its target {target_name} has "
            f"{target.shape}. Both must be on one grid."
        )


def scan_names(folder: Path, pattern: str = "*") -> list[str]:
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    names = [path.relative_to(folder).as_posix() for path in list_pictures(folder, SUFFIXES) if path.match(pattern)]
    if not names:
        matching = f" that match data.match={pattern!r}" * (pattern != "*")
        raise UsageError(f"{folder} holds no scans ({', '.join(SUFFIXES)}){matching}.")
    return names


def named_as_inputs(names: Sequence[str]) -> list[str]:
    return [name for name in names if (found := _VERSION.search(name)) and found[0] == "0"]


def _partner(name: str) -> str:
    return _VERSION.sub(lambda found: str(1 - int(found[0])), name, count=1)


def _all_pairs(data: ConfigDict) -> list[Pair]:
    if not data.root:
        return [Pair(f"{seed:05d}.png", seed) for seed in range(data.generated.count)]
    root = Path(data.root).expanduser()
    names = scan_names(root, data.match or "*")
    if not (paired := list(filter(_VERSION.search, names))):
        return [Pair(name, root / name) for name in names]
    if alone := [name for name in paired if not (root / _partner(name)).is_file()]:
        raise UsageError(f"In {root}, {some(alone)} must have a partner, such as {_partner(alone[0])}.")
    if strays := sorted(set(names).difference(paired)):
        log.warning("Leaving out what has neither _V0 nor _V1 in its name: %s.", some(strays))
    inputs = dict.fromkeys(named_as_inputs([*paired, *map(_partner, paired)]))
    return [Pair(name, root / _partner(name), root / name) for name in inputs]


def list_pairs(data: ConfigDict, split: str) -> list[Pair]:
    """The splits depend on the names alone, and packing keeps them."""
    found: dict[str, Pair] = {}
    for pair in _all_pairs(data):
        if (other := found.setdefault(pair.packed_name(0), pair)) != pair:
            raise UsageError(f"{other.input} and {pair.name} are one scan. Choose with --config.data.match='*.npy'.")
    pairs = [found[name] for name in sorted(found)]
    if split == "all":
        return pairs
    order, parts = np.random.RandomState(0).permutation(len(pairs)), {}  # A stream that NumPy never changes.
    for name in ("test", "val"):
        share = data[f"{name}_share"]
        parts[name], order = np.split(order, [int(len(pairs) * share + 1e-9)])
        if share and not len(parts[name]):
            raise UsageError(
                f"{data.root or 'The data'} has {len(pairs)} scans, too few for data.{name}_share={share} to hold "
                "one. Raise it, or set it to 0; to evaluate all of them, pass --config.data.split=all."
            )
    if not len(chosen := parts.get(split, order)):
        raise NothingToScore(f"data.{split}_share is 0.")
    return [pairs[index] for index in sorted(chosen)]


def pack(config: ConfigDict, output: Path) -> None:
    """Every pair as two `.npy` files."""
    if output.resolve().is_relative_to(Path(config.data.root).expanduser().resolve()):
        raise UsageError(f"--output={output} is inside data.root. Choose another folder.")
    pairs = list_pairs(config.data, "all")
    if taken := [str(path) for pair in pairs for x in (0, 1) if (path := output / pair.packed_name(x)).exists()]:
        raise UsageError(f"--output={output} already holds {some(taken)}. Choose another folder.")
    if not config.data.channels and pairs[0].name.lower().endswith(PICTURE_SUFFIXES):
        config = with_overrides(config, {"data.channels": 3})  # Grey ones too, so that all have one shape.
    if config.data.peak != 1:
        log.warning("Packed scans lie in [0, 1]. Use them with data.peak=1.")
    for pair in pairs:
        scan, target = pair.read(config)
        (output / pair.name).parent.mkdir(parents=True, exist_ok=True)
        for version, slices in enumerate((scan.slices, target)):
            np.save(output / pair.packed_name(version), as_volume(slices, config.data.slice_axis))
