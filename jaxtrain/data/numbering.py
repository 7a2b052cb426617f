"""The numbers in the names of frames and labels: their order, and labels that are numbered differently."""

import re
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from jaxtrain.errors import UsageError, join_first_few

_DECIMAL_NAME = re.compile(r"(?P<prefix>.*?)(?P<whole>\d+)(?:[.,](?P<fraction>\d+))?(?P<unit>\D*)")
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")


def in_time_order(frames: Sequence[Path]) -> list[Path]:
    """Reorders frames from natural order, if their names are decimal numbers: 0.25 comes before 0.5."""
    names = [match for frame in frames if (match := _DECIMAL_NAME.fullmatch(frame.stem))]
    if len(names) < len(frames) or len({(name["prefix"], name["unit"]) for name in names}) != 1:
        return list(frames)
    fractions = [name["fraction"] or "0" for name in names]
    times = [Decimal(f"{name['whole']}.{fraction}") for name, fraction in zip(names, fractions, strict=True)]
    has_counter = any(len(fraction) > 1 and fraction.endswith("0") for fraction in fractions)  # As in 1.9, 1.10.
    if has_counter or times == sorted(times):
        return list(frames)
    steps = np.diff(np.array(sorted(times), float))
    if steps.max() > 1.5 * steps.min():
        earlier = next(index for index in range(len(times)) if times[index] > times[index + 1])
        raise UsageError(
            f"Does {frames[earlier]} come before {frames[earlier + 1].name}, or after it as a decimal number does? "
            "Give all names the same number of digits."
        )
    return [frame for _, frame in sorted(zip(times, frames, strict=True))]


def last_number(name: str) -> int | None:
    match = _LAST_NUMBER.search(name)
    return int(match[1]) if match else None


def refuse_shift(origin: object, labelled: Collection[int | None], frames: Collection[int | None]) -> None:
    """Refuses labels of which some have no frame, while all would have one if numbered one higher or lower."""
    numbers, frame_numbers = ({number for number in side if number is not None} for side in (labelled, frames))
    if numbers <= frame_numbers:
        return
    for shift in (1, -1):
        if {number + shift for number in numbers} <= frame_numbers:
            raise UsageError(
                f"The labels in {origin} seem to be shifted by one: they go from {min(numbers)} to {max(numbers)}, and "
                f"the frames from {min(frame_numbers)} to {max(frame_numbers)}. Number both alike."
            )


def describe_unmatched(kind: str, names: Collection[object]) -> str:
    """Counts and names labels that have no image. `kind` is a plural, such as "masks"."""
    return f"There is no image for {len(names)} of the {kind}: {join_first_few(map(str, names))}."


def require_images(kind: str, labels: Mapping[str, object], images: Collection[str], folder: Path) -> None:
    """Refuses label files, by their stems, that have no image of the same name in `folder`."""
    if unmatched := [file for stem, file in labels.items() if stem not in images]:
        raise UsageError(f"{describe_unmatched(kind, unmatched)} Each must be named like an image in {folder}.")
