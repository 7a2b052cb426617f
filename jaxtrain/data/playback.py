"""What a video is besides its frames, and what a video that is made from those frames must keep."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

# These are the codes of ITU-T H.273, which FFmpeg uses too.
BT709, UNSPECIFIED, BT601 = 1, 2, 6
LIMITED_RANGE = 1


class ColourTags(NamedTuple):
    matrix: int = BT601
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED
    range: int = LIMITED_RANGE


class Playback(NamedTuple):
    """The defaults are those of a folder of frames: 24 per second, with square pixels and no sound."""

    time_base: Fraction = Fraction(1, 24)  # The unit of the time stamps, in seconds.
    stamps: Sequence[int] = (0, 1)  # When each frame starts, and when the last ends. Further frames last as long as it.
    pixel_aspect: Fraction = Fraction(1)  # A pixel's displayed width over its height.
    colour: ColourTags = ColourTags()
    sound: Path | None = None  # The file that has the audio tracks.
    sound_start: Fraction = Fraction(0)  # The time in that file, in seconds, that time stamp 0 stands for.

    def stamp(self, index: int) -> int:
        if index < len(self.stamps):
            return self.stamps[index]
        return self.stamps[-1] + (index + 1 - len(self.stamps)) * (self.stamps[-1] - self.stamps[-2])

    @property
    def rate(self) -> Fraction:
        """The mean number of frames per second."""
        return (len(self.stamps) - 1) / ((self.stamps[-1] - self.stamps[0]) * self.time_base)


def explain_pixel_aspect(size: tuple[int, ...], pixel_aspect: Fraction) -> str:
    """Returns a sentence, with a leading space, for a user who has measured a frame of this size in a player."""
    if pixel_aspect == 1:
        return ""
    height, width = size
    return (
        f" The video is anamorphic: its pixel aspect is {pixel_aspect.numerator}:{pixel_aspect.denominator}, so a "
        f"player shows its {width}x{height} pixels as {round(width * pixel_aspect)}x{height}."
    )
