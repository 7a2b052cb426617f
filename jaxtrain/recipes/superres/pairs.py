"""Pairs each low-resolution input with its target, and divides the pairs into splits.

A file with `_V0` in its name is an input, and the same name with `_V1` is its target. If no file is named so, every
file is a target, and its input is simulated.
"""

import logging
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.loading import with_overrides
from jaxtrain.config.settings import settings_from
from jaxtrain.data.images import PICTURE_SUFFIXES, list_pictures
from jaxtrain.data.scenes import Scene
from jaxtrain.data.splits import hold_out
from jaxtrain.errors import NothingToScore, UsageError, join_first_few
from jaxtrain.recipes.superres.degrade import DegradeSettings, degrade_slices
from jaxtrain.recipes.superres.scans import Scan, ScanSettings, read_scan, scan_from_image, slices_to_volume
from jaxtrain.recipes.superres.volume_files import SCAN_SUFFIXES

log = logging.getLogger(__name__)
SPLITS = ("train", "val", "test", "all")
_VERSION_DIGIT = re.compile(r"(?<=_[Vv])[01](?!\d)(?=[^/]*$)")  # The digit of `_V0` or `_V1` in a path's last part.
_SUFFIX = re.compile(r"(\.nii)?\.\w+$", re.IGNORECASE)


@dataclass(frozen=True)
class PairSettings:
    """The settings that decide how a pair is read or simulated."""

    scan: ScanSettings
    degrade: DegradeSettings
    generated_size: int

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        scan = settings_from(ScanSettings, config.data)
        return settings_from(cls, config, scan=scan, generated_size=config.data.generated.size)


class Pair(NamedTuple):
    name: str  # The input's path inside `data.root`, or the target's if the input is simulated.
    target: Path | int  # A file, or the seed of a generated image.
    input: Path | None = None

    def read(self, settings: PairSettings) -> tuple[Scan, np.ndarray]:
        """Returns the input scan, and the target's slices (S, H, W, C)."""
        if isinstance(self.target, int):
            scene = Scene([self.target], (settings.generated_size, settings.generated_size), (4, 6))
            target = scan_from_image(scene.render(0)[0], settings.scan.channels)
            return self._simulate_input(target, settings.degrade), target.slices
        if self.input is None:
            target = read_scan(self.target, settings.scan)
            return self._simulate_input(target, settings.degrade), target.slices
        scan = read_scan(self.input, settings.scan)
        # The window comes from the input, because prediction has no target to take it from.
        target = read_scan(self.target, settings.scan, scan.window)
        require_same_shape(self.input, scan.slices, self.target, target.slices)
        return scan, target.slices

    def _simulate_input(self, target: Scan, settings: DegradeSettings) -> Scan:
        """Degrades the target. The name seeds the noise, so a pair's input is the same in every run."""
        if settings.along == "slices" and len(target.slices) == 1:
            raise UsageError(f"degrade.along=slices needs volumes, and {self.name} has one slice.")
        rng = np.random.default_rng(zlib.crc32(self.name.encode(errors="replace")))
        return target._replace(slices=degrade_slices(target.slices, settings, rng))

    def packed_name(self, version: int) -> str:
        """Returns the name under which `pack` writes the input (version 0) or the target (version 1)."""
        if self.input is None:
            return f"{self.name}_V{version}.npy"
        stem = _SUFFIX.sub("", self.name)
        return _VERSION_DIGIT.sub(str(version), stem) + ".npy"


def require_same_shape(name: object, slices: np.ndarray, target_name: object, target: np.ndarray) -> None:
    if slices.shape != target.shape:
        raise UsageError(
            f"{name} has {slices.shape} slices, rows, columns and channels, but its target {target_name} has "
            f"{target.shape}. Both must be on one grid."
        )


def list_scan_names(folder: Path, pattern: str = "*") -> list[str]:
    """Returns the relative paths of the scans that match the pattern, in a folder and its subfolders."""
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.")
    paths = [path for path in list_pictures(folder, SCAN_SUFFIXES) if path.match(pattern)]
    if not paths:
        matching = "" if pattern == "*" else f" that match data.match={pattern!r}"
        raise UsageError(f"{folder} holds no scans ({', '.join(SCAN_SUFFIXES)}){matching}.")
    return [path.relative_to(folder).as_posix() for path in paths]


def is_input_name(name: str) -> bool:
    version = _VERSION_DIGIT.search(name)
    return version is not None and version[0] == "0"


def _partner_name(name: str) -> str:
    """Returns an input's target's name, or a target's input's name."""
    return _VERSION_DIGIT.sub("1" if is_input_name(name) else "0", name, count=1)


def _find_pairs(data: ConfigDict) -> list[Pair]:
    if not data.root:
        return [Pair(f"{seed:05d}.png", seed) for seed in range(data.generated.count)]
    root = Path(data.root).expanduser()
    names = list_scan_names(root, data.match or "*")
    versioned = [name for name in names if _VERSION_DIGIT.search(name)]
    if not versioned:
        return [Pair(name, root / name) for name in names]
    if unpaired := [name for name in versioned if not (root / _partner_name(name)).is_file()]:
        raise UsageError(
            f"In {root}, {join_first_few(unpaired)} must have a partner, such as {_partner_name(unpaired[0])}."
        )
    if unversioned := sorted(set(names).difference(versioned)):
        log.warning("Leaving out what has neither _V0 nor _V1 in its name: %s.", join_first_few(unversioned))
    # `data.match` may have selected only one file of a pair.
    both_sides = [*versioned, *map(_partner_name, versioned)]
    input_names = dict.fromkeys(filter(is_input_name, both_sides))
    return [Pair(name, target=root / _partner_name(name), input=root / name) for name in input_names]


def list_pairs(data: ConfigDict, split: str) -> list[Pair]:
    """Returns a split's pairs. The split of a pair follows from its packed name, so packing does not change it."""
    pairs: dict[str, Pair] = {}
    for pair in _find_pairs(data):
        first = pairs.setdefault(pair.packed_name(0), pair)
        if first != pair:
            raise UsageError(f"{first.input} and {pair.name} are one scan. Choose with --config.data.match='*.npy'.")
    names = sorted(pairs)
    if split != "all":
        names = sorted(_names_in_split(names, data, split))
    return [pairs[name] for name in names]


def _names_in_split(names: Sequence[str], data: ConfigDict, split: str) -> set[str]:
    test_names, val_names = _held_out_names(names, data)
    held_out = {"test": test_names, "val": val_names}
    for held_out_split, members in held_out.items():
        share = data[f"{held_out_split}_share"]
        if share and not members:
            raise UsageError(
                f"{data.root or 'The data'} has {len(names)} scans, too few for data.{held_out_split}_share={share} to "
                "hold one. Raise it, or set it to 0; to evaluate all of them, pass --config.data.split=all."
            )
    split_names = held_out.get(split, set(names) - test_names - val_names)
    if not split_names:
        raise NothingToScore(f"data.{split}_share is 0.")
    return split_names


def _held_out_names(names: Sequence[str], data: ConfigDict) -> list[set[str]]:
    """Returns the names for testing and those for validation."""
    if data.split_version > 1:
        return hold_out(names, data.test_share, data.val_share)
    # Runs with `data.split_version=1` keep the split that they started with.
    order = np.random.RandomState(0).permutation(len(names))
    ends = np.cumsum([int(len(names) * share + 1e-9) for share in (data.test_share, data.val_share)])
    test_indices, val_indices, _ = np.split(order, ends)
    return [{names[index] for index in indices} for indices in (test_indices, val_indices)]


def pack(config: ConfigDict, output: Path) -> None:
    """Writes every pair as two `.npy` files with values in [0, 1]."""
    if output.resolve().is_relative_to(Path(config.data.root).expanduser().resolve()):
        raise UsageError(f"--output is inside data.root={config.data.root}. Choose another folder.")
    pairs = list_pairs(config.data, "all")
    if not config.data.channels and pairs[0].name.lower().endswith(PICTURE_SUFFIXES):
        # Grey photographs get three channels too, so that all packed files have the same number.
        config = with_overrides(config, {"data.channels": 3})
    if (config.data.floor, config.data.peak) != (0, 1):
        log.info("Packed scans lie in [0, 1]. Use them with the default data.floor and data.peak.")
    settings = PairSettings.from_config(config)
    for pair in pairs:
        scan, target = pair.read(settings)
        (output / pair.name).parent.mkdir(parents=True, exist_ok=True)
        for version, slices in enumerate((scan.slices, target)):
            np.save(output / pair.packed_name(version), slices_to_volume(slices, settings.scan.slice_axis))
