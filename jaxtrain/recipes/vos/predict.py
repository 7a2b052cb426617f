"""Writing masks for a clip or a data set."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.images import list_images, object_ids, read_frame, read_mask, write_mask
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.datasets import held_out_videos
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.recipes.vos.videos import Video, file_video


def track_video(tracker: Tracker, video: Video, given: Collection[int]) -> Iterator[np.ndarray]:
    """The labels (H, W) of every frame, from the masks of the `given` frames."""
    if not object_ids(video.mask(min(given))):
        raise UsageError(f"The mask of frame {video.frame_names[min(given)]} of {video.name} shows no object.")
    for time, name in enumerate(video.frame_names):
        frame, mask = video.frame(time), video.mask(time) if time in given else None
        try:
            yield tracker.track(frame, mask)
        except UsageError as error:
            raise UsageError(f"Frame {name} of {video.name}: {error}") from error


def predict(make_tracker: Callable[[], Tracker], data: ConfigDict, request: Request) -> None:
    if request.input and request.mask:
        video = _clip(request.input, request.mask)
        if request.output.resolve() in (request.input.resolve(), request.mask.resolve(), request.mask.resolve().parent):
            raise UsageError(f"--output={request.output} holds the input, which could be overwritten. Choose another.")
        _write(make_tracker(), video, video.labelled, request.output)
    elif request.input or request.mask:
        raise UsageError("To predict on a clip, pass both --input=FRAMES and --mask=FILE; on data.root, neither.")
    else:
        for video in held_out_videos(data):
            _write(make_tracker(), video, video.labelled[:1], request.output / "Annotations" / "480p" / video.name)


def _clip(folder: Path, mask: Path) -> Video:
    if not (frames := list_images(folder)):
        raise UsageError(f"--input={folder} is not a folder with JPEG or PNG frames.")
    masks = {0: mask}
    if mask.is_dir():
        positions = {path.stem: position for position, path in enumerate(frames)}
        files = list_images(mask)
        if not files or (strays := [path for path in files if path.stem not in positions]):
            problem = f"{strays[0].name} is not named after a frame" if files else "it holds no PNG file"
            raise UsageError(f"--mask={mask}: {problem}. Name each mask like its frame, such as {frames[0].stem}.png.")
        masks = {positions[path.stem]: path for path in files}
    return file_video(str(folder), frames, masks, read_frame, read_mask)


def _write(tracker: Tracker, video: Video, given: Collection[int], folder: Path) -> None:
    masks = zip(video.frame_names, track_video(tracker, video, given), strict=True)
    for name, labels in tqdm(masks, video.name, len(video.frame_names), unit="frame", disable=None):
        write_mask(folder / f"{name}.png", labels)
