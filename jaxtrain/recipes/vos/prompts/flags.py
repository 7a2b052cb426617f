"""Prompts from `--box`, `--point` and `--absent`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxtrain.data.clip import Clip
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.prompts.prompt import Prompt, frame_time, free_ids

_FORMS = {"--box": "X0,Y0,X1,Y1[,id=N][,frame=NAME]", "--point": "X,Y[,negative][,id=N][,frame=NAME]"}


class _Flag(NamedTuple):
    origin: str
    numbers: tuple[float, ...]
    time: int
    id: int | None
    negative: bool


def _parse(flag: str, text: str, length: int, clip: Clip) -> _Flag:
    origin, parts = f"{flag}={text}", [part.strip() for part in text.strip(" []()").split(",")]
    options = dict(part.partition("=")[::2] for part in parts[length:])
    allowed = {"id", "frame", "negative"} if flag == "--point" else {"id", "frame"}
    try:
        numbers = tuple(map(float, parts[:length]))
        label = int(options["id"]) if "id" in options else None
        if len(numbers) != length or options.keys() - allowed or options.get("negative"):
            raise ValueError(text)
    except ValueError:
        raise UsageError(f"Cannot read {origin}. Write {flag}={_FORMS[flag]}.") from None
    time = frame_time(origin, options["frame"], clip) if "frame" in options else 0
    return _Flag(origin, numbers, time, label, "negative" in options)


def box_and_point_prompts(
    boxes: Sequence[str], points: Sequence[str], clip: Clip, taken_ids: Collection[int]
) -> list[Prompt]:
    """Each box without an id is a new object. Clicks without one belong to the only box, or to one new object."""
    box_flags = [_parse("--box", text, 4, clip) for text in boxes]
    point_flags = [_parse("--point", text, 2, clip) for text in points]
    new_ids = free_ids({*taken_ids, *(flag.id for flag in box_flags)})
    prompts = [Prompt(x.origin, x.time, next(new_ids) if x.id is None else x.id, box=x.numbers) for x in box_flags]

    boxed_ids = {prompt.id for prompt in prompts}
    if len(boxed_ids) > 1 and (nameless := [flag for flag in point_flags if flag.id is None]):
        raise UsageError(f"{nameless[0].origin} could belong to any of the boxes. Add its object, as in X,Y,id=1.")
    default_id = boxed_ids.pop() if boxed_ids else next(free_ids({*taken_ids, *(flag.id for flag in point_flags)}))
    for flag in point_flags:
        positive, negative = ((), (flag.numbers,)) if flag.negative else ((flag.numbers,), ())
        label = default_id if flag.id is None else flag.id
        prompts.append(Prompt(flag.origin, flag.time, label, points=positive, negative_points=negative))
    return prompts


def absent_prompts(text: str, clip: Clip) -> list[Prompt]:
    """Parses `FRAME:ID,FRAME:ID`."""
    prompts = []
    for entry in filter(None, map(str.strip, text.split(","))):
        frame, _, label = entry.rpartition(":")
        if not (frame and label.isdecimal()):
            raise UsageError(
                f"--absent has {entry!r}. Write a frame's name and an object's id, such as {clip.name(0)}:1."
            )
        prompts.append(Prompt(origin := f"--absent={entry}", frame_time(origin, frame, clip), int(label), absent=True))
    return prompts
