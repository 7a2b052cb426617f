"""The lines of a manifest, in jaxtrain's spelling or in NeMo's. A line is a whole recording or a segment of one."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxtrain.errors import UsageError

Text = str | list[str]  # A string of characters, or a list of labels such as phonemes.
_UNREAD_KEYS = ("start", "end", "start_time", "end_time", "begin_time", "channel", "channel_selector")
_TOLERANCE = 0.1  # In seconds. Manifests round their durations.


class ManifestLine(NamedTuple):
    audio: str
    text: Text
    offset: float | None  # In seconds, as is the duration.
    duration: float | None

    @classmethod
    def parse(cls, where: str, entry: Mapping[str, Any]) -> Self:
        audio = entry.get("audio", entry.get("audio_filepath"))
        if not isinstance(audio, str) or not _is_text(entry.get("text")):
            raise UsageError(f'{where} needs "audio", a path, and "text", which is a string or a list of labels.')
        if unread := [key for key in _UNREAD_KEYS if entry.get(key) is not None]:
            raise UsageError(
                f'{where}: "{unread[0]}" is not followed. Give a segment as "offset" and "duration", in seconds, and '
                "save a channel as a file of its own."
            )
        return cls(audio, entry["text"], _seconds(where, entry, "offset"), _seconds(where, entry, "duration"))

    @property
    def name(self) -> str:
        """The audio's path and, for a segment, its start in the notation of media fragments."""
        return self.audio if self.offset is None else f"{self.audio}#t={self.offset}"

    def seconds_of(self, recording_seconds: float) -> float:
        """Returns the length of this line's part of its recording."""
        left = recording_seconds - (self.offset or 0)
        stated = left if self.duration is None else self.duration
        if self.offset is None:
            if stated < left - max(_TOLERANCE, 0.05 * left):
                raise UsageError(
                    f'"duration" is {stated:g}, but {self.audio} lasts {left:.2f} s. Correct it or, for a segment, '
                    'add "offset": 0.'
                )
            return left
        if min(stated, left) <= 0 or stated > left + _TOLERANCE:
            raise UsageError(
                f"{self.audio} lasts {recording_seconds:.2f} s, and has no segment from {self.offset:g} to "
                f"{self.offset + stated:g} s."
            )
        return min(stated, left)


def _is_text(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(label, str) and label for label in value)
    return isinstance(value, str)


def _seconds(where: str, entry: Mapping[str, Any], key: str) -> float | None:
    if entry.get(key) is None:
        return None
    try:
        seconds = float(entry[key])
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UsageError(f'{where}: "{key}" must be a number of seconds, not {entry[key]!r:.40}.')
    return seconds
