"""Lists a split's utterances: from a manifest, from the Free Spoken Digit Dataset, or synthetic ones."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.splits import holdout_split_indices, needs_holding_out, resolve_split_name
from jaxtrain.data.text import read_json_lines
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.speech.audio import list_audio_files, read_audio, read_duration
from jaxtrain.recipes.speech.manifests import ManifestLine, Text
from jaxtrain.recipes.speech.tones import Tones

_DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGIT_FILE = re.compile(r"(?P<digit>\d)_\w+_(?P<take>\d+)")
_DIGIT_TEST_TAKES = 5  # The data set's authors hold out this many of each speaker's first takes.


class Utterance(NamedTuple):
    where: str  # The file and the line that list it, for error messages.
    name: str  # The audio path as its manifest spells it, with `#t=OFFSET` for a segment.
    source: Path | Tones
    text: Text
    seconds: float
    offset: float = 0  # Where it starts in its file, in seconds.

    def read(self, rate: int) -> np.ndarray:
        """Returns the float32 samples (N,) at this sample rate."""
        if isinstance(self.source, Tones):
            return self.source.synthesise(rate)
        try:
            return read_audio(self.source, rate, self.offset, self.seconds)
        except UsageError as error:
            raise UsageError(f"{self.where}: {error}") from error


def list_split(data: ConfigDict, split: str) -> list[Utterance]:
    """Returns a split's utterances, and refuses a split that is empty or has one longer than `data.max_seconds`."""
    if not data.root:
        return _generate_split(data, split)
    root = Path(data.root).expanduser()
    if not root.is_dir():
        raise UsageError(f"There is no folder {root}.")
    utterances = _read_split(root, data, split)
    if not utterances:
        raise NothingToScore(f"{root} has no utterances of the split {split!r}. They would be listed in {split}.jsonl.")
    for utterance in utterances:
        if utterance.seconds > data.max_seconds:
            raise UsageError(
                f"{utterance.where}: it lasts {utterance.seconds:.1f} s, and data.max_seconds is {data.max_seconds}."
            )
    return utterances


def _read_split(root: Path, data: ConfigDict, split: str) -> list[Utterance]:
    find_manifest = partial(_find_manifest, root)
    training_manifest = find_manifest(data.train_split)
    if training_manifest and needs_holding_out(data, split, find_manifest):
        utterances = _read_manifest(training_manifest)
        recordings = [utterance.name.partition("#t=")[0] for utterance in utterances]  # None is on both sides.
        return [utterances[index] for index in holdout_split_indices(recordings, data, split)]
    manifest = find_manifest(resolve_split_name(split, find_manifest, data.train_split) or split)
    if manifest:
        return _read_manifest(manifest)
    return _list_spoken_digits(root / "recordings", split)


def _find_manifest(root: Path, split: str) -> Path | None:
    candidates = (root / f"{split}.jsonl", root / f"{split}.json")
    return next((path for path in candidates if path.is_file()), None)


def _read_manifest(path: Path) -> list[Utterance]:
    """Reads a manifest, whose audio paths are relative to its folder."""
    utterances = []
    duration_of = cache(read_duration)
    for where, entry in read_json_lines(path):
        line = ManifestLine.parse(where, entry)
        text = " ".join(unicodedata.normalize("NFC", line.text).split()) if isinstance(line.text, str) else line.text
        file = path.parent / line.audio.replace("\\", "/")
        try:
            seconds = line.seconds_of(duration_of(file))
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from error
        utterances.append(Utterance(where, line.name, file, text, seconds, line.offset or 0))
    return utterances


def _list_spoken_digits(folder: Path, split: str) -> list[Utterance]:
    """Lists the Free Spoken Digit Dataset. Its only held-out part is `test`, so `val` means that too."""
    utterances = []
    for file in list_audio_files(folder):
        match = _DIGIT_FILE.fullmatch(file.stem)
        if not match:
            continue
        file_splits = ("val", "test") if int(match["take"]) < _DIGIT_TEST_TAKES else ("train",)
        if split in file_splits:
            word = _DIGIT_WORDS[int(match["digit"])]
            utterances.append(Utterance(str(file), file.name, file, word, read_duration(file)))
    return utterances


def _generate_split(data: ConfigDict, split: str) -> list[Utterance]:
    count = data.generated.train if split == data.train_split else data.generated.test
    utterances = []
    for index in range(count):
        tones = Tones(seed=(zlib.crc32(split.encode()), index))
        name = f"{split}{index:04d}"
        utterances.append(Utterance(name, name, tones, tones.text(), tones.seconds()))
    return utterances


def detect_unit(utterances: Sequence[Utterance]) -> str:
    """Returns the value of `data.unit` that suits the first text that is not empty."""
    first_text = next((utterance.text for utterance in utterances if utterance.text), "")
    return "character" if isinstance(first_text, str) else "label"


def require_unit(unit: str, utterances: Sequence[Utterance]) -> None:
    """Refuses a list where `data.unit` asks for strings, and a string where it asks for lists."""
    for utterance in utterances:
        is_string = isinstance(utterance.text, str)
        if utterance.text and is_string != (unit == "character"):
            kind = "a string" if is_string else "a list"
            raise UsageError(
                f"{utterance.where}: the text is {kind}, unlike the training data's, as data.unit={unit} says."
            )
