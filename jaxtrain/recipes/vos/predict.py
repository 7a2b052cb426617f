"""Writing masks for a clip or a data set."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.ahead import prefetch
from jaxtrain.data.images import PICTURE_SUFFIXES, image_size, list_frames, read_frame
from jaxtrain.data.masks import BENCHMARK_PALETTE, VOID, MaskReader, object_ids, write_mask
from jaxtrain.data.video_files import DEFAULT_RATE, VideoFile, VideoWriter
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.benchmark import track_video
from jaxtrain.recipes.vos.data.datasets import held_out_set
from jaxtrain.recipes.vos.data.videos import DataSet
from jaxtrain.recipes.vos.tracker import MAX_OBJECTS, Tracker
from jaxtrain.reports.drawing import overlay_masks
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_SUBMISSION, _OVERLAY = "submission.zip", "overlay.mp4"


def predict(data: ConfigDict, make_tracker: Callable[..., Tracker], variables: Variables, request: Request) -> None:
    if request.input and request.mask:
        _predict_clip(make_tracker(variables), request.input, request.mask, request, data.masks)
    elif request.input or request.mask or request.absent:
        raise UsageError("To predict on a clip, pass both --input and --mask; to predict on data.root, neither.")
    else:
        found = held_out_set(data, whole=True)
        _predict_set(make_tracker(variables, benchmark=True, output_height=found.output_height), found, request)


def _predict_set(tracker: Tracker, found: DataSet, request: Request) -> None:
    for name, reason in found.unusable.items():
        raise UsageError(f"Cannot predict on {name}: {reason}")
    layout = Path("Annotations", "480p" if found.kind == "davis" else "")
    # DAVIS's scorer wants the videos at the top of the archive, and YouTube-VOS's wants them in Annotations/.
    archived = Path() if found.kind == "davis" else layout
    output, seconds = request.output, list[float]()
    names = (f"{layout.as_posix()}/{video.name}/{name}.png" for video in found.videos for name in video.frame_names)
    request.destination.require_free([_SUBMISSION, *names])
    bar = tqdm(total=sum(len(video.frame_names) for video in found.videos), unit="frame", disable=None)
    with bar, ZipFile(output / _SUBMISSION, "w", ZIP_DEFLATED) as submission:
        for video in found.videos:
            for time, labels in enumerate(track_video(tracker, video, seconds)):
                file = layout / video.name / f"{video.frame_names[time]}.png"
                if video.submitted:
                    write_mask(output / "all_frames" / file, labels, BENCHMARK_PALETTE)
                if time in video.submitted or not video.submitted:
                    write_mask(output / file, labels, BENCHMARK_PALETTE)
                    submission.write(output / file, archived / file.relative_to(layout))
                bar.update()
    if seconds:
        log.info("Tracked %.1f frames per second.", 1 / np.median(seconds))


class _Frame(NamedTuple):
    name: str
    origin: str
    pixels: np.ndarray


def _predict_clip(tracker: Tracker, source: Path, mask: Path, request: Request, settings: ConfigDict) -> None:
    frames: Iterator[_Frame]
    if source.is_file() and source.suffix.lower() not in PICTURE_SUFFIXES:
        video = VideoFile(source)
        frames = (_Frame(f"{time:05d}", f"Frame {time} of {source}", pixels) for time, pixels in enumerate(video))
        rate, length, position = video.rate, video.length, _numbered(video.length)
        names = [f"{time:05d}" for time in range(length or 1)]
    else:
        files = _frame_files(source, mask)
        frames = (_Frame(file.stem, str(file), read_frame(file)) for file in files)
        names = [file.stem for file in files]
        rate, length, position = DEFAULT_RATE, len(files), {name: time for time, name in enumerate(names)}.get
    if (first := next(frames, None)) is None:
        raise UsageError(f"--input={source} has no frames.")
    request.destination.require_free([_OVERLAY, *(f"{name}.png" for name in names)])
    masks = _given_masks(mask, position, first, MaskReader(settings.white, settings.threshold))
    absent, output = _absent_objects(request.absent, position, first), request.output

    def track(time: int, frame: _Frame) -> tuple[_Frame, np.ndarray]:
        try:
            return frame, tracker.track(
                frame.pixels, masks.pop(time)() if time in masks else None, absent.pop(time, ())
            )
        except UsageError as error:
            raise UsageError(f"{frame.origin}: {error}") from error

    tracked = prefetch(starmap(track, enumerate(prefetch(chain([first], frames)))))
    with VideoWriter(output / _OVERLAY, rate) as writer:
        for frame, labels in tqdm(tracked, total=length, unit="frame", disable=None):
            write_mask(output / f"{frame.name}.png", labels)
            writer.write(overlay_masks(frame.pixels, labels))
    if masks:
        raise UsageError(f"--mask={mask} has a mask for frame {min(masks)}, but {source} ends before it.")
    if absent:
        raise UsageError(f"--absent names frame {min(absent)}, but {source} ends before it.")


def _absent_objects(text: str, position: Callable[[str], int | None], first: _Frame) -> dict[int, list[int]]:
    """Parses `FRAME:ID,FRAME:ID` into the ids for each frame's position."""
    absent: dict[int, list[int]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        frame, _, label = entry.rpartition(":")
        if (time := position(frame)) is None or not label.isdecimal():
            raise UsageError(
                f"--absent has {entry!r}. Write a frame's name and an object's id, such as {first.name}:1."
            )
        absent.setdefault(time, []).append(int(label))
    return absent


def _numbered(length: int | None) -> Callable[[str], int | None]:
    """A video file's frames are named by their number, from 0."""
    return lambda name: int(name) if name.isdecimal() and int(name) < (length or np.inf) else None


def _frame_files(folder: Path, mask: Path) -> list[Path]:
    files = [file for file in list_frames(folder) if file.resolve() != mask.resolve()]
    if not files:
        raise UsageError(f"--input={folder} is neither a video file nor a folder with JPEG or PNG frames.")
    size = image_size(files[0])
    if odd := next((file for file in files if image_size(file) != size), None):
        raise UsageError(f"{odd} is not the size of the first frame, {files[0].name}.")
    return files


def _given_masks(
    mask: Path, position: Callable[[str], int | None], first: _Frame, reader: MaskReader
) -> dict[int, Callable[[], np.ndarray]]:
    """Checks all masks now. They are read again when their frames come, so that memory does not grow with them."""
    # A lone mask is the first frame's, unless it is named exactly like another.
    files = {(position(mask.stem) or 0) if len(mask.stem) >= len(first.name) else 0: mask}
    if mask.is_dir():
        files = {}
        for file in list_frames(mask):
            if (time := position(file.stem)) is None:
                raise UsageError(f"The mask {file} is not named after a frame. The first frame's is {first.name}.png.")
            files[time] = file
        if not files:
            raise UsageError(f"--mask={mask} holds no mask.")
    _check_masks(dict(sorted(files.items())), first.pixels.shape[:2], reader)
    return {time: partial(reader, file, first.pixels.shape[:2]) for time, file in files.items()}


def _check_masks(files: Mapping[int, Path], size: tuple[int, ...], reader: MaskReader) -> None:
    objects: set[int] = set()
    for file in files.values():
        labels = reader(file, size)
        objects |= set(object_ids(labels))
        if not objects:
            raise UsageError(f"The mask {file} shows no object. Paint each object in a flat colour on black.")
        if len(objects) > MAX_OBJECTS:
            raise UsageError(f"With {file} there are {len(objects)} objects; the limit is {MAX_OBJECTS}.")
        if (labels == VOID).any():
            log.warning("In %s, 255 is taken as void. To track it, pass --config.data.masks.white=object.", file)
