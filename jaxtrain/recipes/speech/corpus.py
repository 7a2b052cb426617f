"""Utterances: from manifests, from the Free Spoken Digit Dataset, or generated."""

import re
import unicodedata
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import list_pictures
from jaxtrain.data.splits import (
    needs_holding_out,
    share_of_training_split,
    stored_split,
)
from jaxtrain.data.text import read_lines
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.speech import audio

Text = str | list[str]  # Characters, or labels such as phonemes.
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGIT_FILE, _TEST_TAKES = re.compile(r"(\d)_\w+_(\d+)"), 5
_LETTERS = "abcdefgh"


class Tones(NamedTuple):
    """Each letter is a tone of its own pitch, in a little noise."""

    seed: tuple[int, int]

    def plan(self) -> tuple[np.ndarray, np.ndarray]:
        """The letters' places, and the seconds that each sounds and is followed by silence, (N, 2)."""
        rng = np.random.default_rng(self.seed)
        return (letters := rng.integers(len(_LETTERS), size=rng.integers(2, 6))), rng.uniform(
            0.04, [0.1, 0.06], (len(letters), 2)
        )

    def sound(self, rate: int) -> np.ndarray:
        rng, parts = np.random.default_rng([*self.seed, 1]), []
        for letter, (on, off) in zip(*self.plan(), strict=True):
            times, pitch = np.arange(int(on * rate)) / rate, 400 * (1 + letter + rng.uniform(-0.2, 0.2))
            parts += [rng.uniform(1000, 8000) * np.sin(2 * np.pi * pitch * times), np.zeros(int(off * rate))]
        return rng.normal(np.concatenate(parts), 200).astype(np.float32)


class Utterance(NamedTuple):
    where: str  # For messages.
    name: str  # As its manifest has it.
    source: Path | Tones
    text: Text
    seconds: float

    def read(self, rate: int) -> np.ndarray:
        if isinstance(self.source, Tones):
            return self.source.sound(rate)
        try:
            return audio.read_audio(self.source, rate)
        except UsageError as error:
            raise UsageError(f"{self.where}: {error}") from error


def list_split(data: ConfigDict, split: str) -> list[Utterance]:
    if not data.root:
        return _generated(data, split)
    if not (root := Path(data.root).expanduser()).is_dir():
        raise UsageError(f"There is no folder {root}.")
    manifest_of = partial(_manifest, root)
    training = manifest_of(data.train_split)
    if training and needs_holding_out(data, split, manifest_of):
        whole = read_manifest(training)
        utterances = [whole[index] for index in share_of_training_split([x.name for x in whole], data, split)]
    elif manifest := manifest_of(stored_split(split, manifest_of, data.train_split) or split):
        utterances = read_manifest(manifest)
    else:
        utterances = _spoken_digits(root / "recordings", split)
    if not utterances:
        raise NothingToScore(f"{root} has no utterances of the split {split!r}. They would be listed in {split}.jsonl.")
    if long := next((x for x in utterances if x.seconds > data.max_seconds), None):
        raise UsageError(f"{long.where}: it lasts {long.seconds:.1f} s, and data.max_seconds is {data.max_seconds}.")
    return utterances


def _manifest(root: Path, split: str) -> Path | None:
    return next((path for suffix in ("jsonl", "json") if (path := root / f"{split}.{suffix}").is_file()), None)


def unit_of(utterances: list[Utterance]) -> str:
    return "character" if isinstance(next((x.text for x in utterances if x.text), ""), str) else "label"


def name_and_text(where: str, entry: Mapping[str, Any]) -> tuple[str, Text]:
    name, text = entry.get("audio"), entry.get("text")
    if not isinstance(name, str) or not isinstance(text, str | list) or not all(isinstance(x, str) and x for x in text):
        raise UsageError(f'{where} needs "audio", a path, and "text", which is a string or a list of labels.')
    return name, text


def read_manifest(path: Path) -> list[Utterance]:
    """Paths start at its folder. Durations are read from the files, since a wrong one would cut an utterance off."""
    utterances = []
    for where, entry in read_lines(path):
        name, text = name_and_text(where, entry)
        text = " ".join(unicodedata.normalize("NFC", text).split()) if isinstance(text, str) else text
        try:
            utterances.append(
                Utterance(where, name, file := path.parent / name.replace("\\", "/"), text, audio.seconds(file))
            )
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from error
    return utterances


def _spoken_digits(folder: Path, split: str) -> list[Utterance]:
    """Its authors hold the first takes out for testing. It has no other held-out part, so `val` means those too."""
    wanted = {"train": False, "val": True, "test": True}.get(split)
    matches = ((file, _DIGIT_FILE.fullmatch(file.stem)) for file in list_pictures(folder, audio.SUFFIXES))
    return [
        Utterance(str(file), file.name, file, _DIGITS[int(match[1])], audio.seconds(file))
        for file, match in matches
        if match and (int(match[2]) < _TEST_TAKES) == wanted
    ]


def _generated(data: ConfigDict, split: str) -> list[Utterance]:
    utterances = []
    for number in range(data.generated.train if split == data.train_split else data.generated.test):
        tones, name = Tones((zlib.crc32(split.encode()), number)), f"{split}{number:04d}"
        letters, durations = tones.plan()
        utterances.append(Utterance(name, name, tones, "".join(_LETTERS[x] for x in letters), durations.sum()))
    return utterances
