"""Which poor scan goes with which sharp one, and which pairs make a split."""

import logging
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.loading import with_overrides
from jaxtrain.data.images import PICTURE_SUFFIXES, list_pictures
from jaxtrain.data.scenes import Scene
from jaxtrain.data.splits import hold_out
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
        elif self.input:
            scan = read_scan(self.input, data)
            target = read_scan(self.target, data, scan.window)  # Prediction has only the input to take it from.
            require_same_shape(self.input, scan.slices, self.target, target.slices)
            return scan, target.slices
        else:
            target = read_scan(self.target, data)
        if config.degrade.along == "slices" and len(target.slices) == 1:
            raise UsageError(f"degrade.along=slices needs volumes, and {self.name} has one slice.")
        rng = np.random.default_rng(zlib.crc32(self.name.encode(errors="replace")))
        return target._replace(slices=degraded(target.slices, config.degrade, rng)), target.slices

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
    names = sorted(found)
    held_out = dict(zip(("test", "val"), _held_out(names, data), strict=True))
    for name, part in held_out.items():
        if (share := data[f"{name}_share"]) and not part:
            raise UsageError(
                f"{data.root or 'The data'} has {len(pairs)} scans, too few for data.{name}_share={share} to hold "
                "one. Raise it, or set it to 0; to evaluate all of them, pass --config.data.split=all."
            )
    if not (chosen := held_out.get(split, set(names).difference(*held_out.values()))):
        raise NothingToScore(f"data.{split}_share is 0.")
    return [found[name] for name in sorted(chosen)]


def _held_out(names: list[str], data: ConfigDict) -> list[set[str]]:
    """Returns the names for testing and those for validation."""
    if data.split_version > 1:
        return hold_out(names, data.test_share, data.val_share)
    order = np.random.RandomState(0).permutation(len(names))
    ends = np.cumsum([int(len(names) * share + 1e-9) for share in (data.test_share, data.val_share)])
    return [{names[index] for index in part} for part in np.split(order, ends)[:2]]


def pack(config: ConfigDict, output: Path) -> None:
    """Every pair as two `.npy` files."""
    if output.resolve().is_relative_to(Path(config.data.root).expanduser().resolve()):
        raise UsageError(f"--output is inside data.root={config.data.root}. Choose another folder.")
    pairs = list_pairs(config.data, "all")
    if not config.data.channels and pairs[0].name.lower().endswith(PICTURE_SUFFIXES):
        config = with_overrides(config, {"data.channels": 3})  # Grey ones too, so that all have one shape.
    if (config.data.floor, config.data.peak) != (0, 1):
        log.info("Packed scans lie in [0, 1]. Use them with the default data.floor and data.peak.")
    for pair in pairs:
        scan, target = pair.read(config)
        (output / pair.name).parent.mkdir(parents=True, exist_ok=True)
        for version, slices in enumerate((scan.slices, target)):
            np.save(output / pair.packed_name(version), as_volume(slices, config.data.slice_axis))
