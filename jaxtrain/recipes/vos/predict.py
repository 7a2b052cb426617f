"""Writing masks for a clip or a data set."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.clip import open_clip
from jaxtrain.data.images import write_picture
from jaxtrain.data.masks import BENCHMARK_PALETTE, object_ids, write_mask
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.benchmark import track_video
from jaxtrain.recipes.vos.both_ways import track_both_ways
from jaxtrain.recipes.vos.data.datasets import held_out_set
from jaxtrain.recipes.vos.data.videos import DataSet
from jaxtrain.recipes.vos.pictures import draw_prompts
from jaxtrain.recipes.vos.prompts.gather import gather_prompts
from jaxtrain.recipes.vos.prompts.prompt import Prompt, by_time
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.recipes.vos.writers import expected_files, open_writers
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_SUBMISSION = "submission.zip"
_ARCHIVED_WITHOUT_FOLDER = ("davis", "mose", "vost", "sav")  # YouTube-VOS and LVOS want the videos in Annotations/.


def predict(config: ConfigDict, make_tracker: Callable[..., Tracker], variables: Variables, request: Request) -> None:
    has_prompts = bool(request.mask) or any(request.prompts)
    if request.input and has_prompts:
        _predict_clip(config, make_tracker(variables), request.input, request)
    elif request.input or has_prompts:
        raise UsageError(
            "To predict on a clip, pass both --input and a prompt: --mask, --box, --point or --prompts. "
            "To predict on data.root, pass neither."
        )
    else:
        videos = held_out_set(config.data, whole=True)
        _predict_set(make_tracker(variables, benchmark=True, output_height=videos.output_height), videos, request)


def _predict_clip(config: ConfigDict, tracker: Tracker, source: Path, request: Request) -> None:
    clip = open_clip(source, request.mask)
    prompts = gather_prompts(request.mask, request.prompts, clip, config.data.masks)
    if not tracker.takes_points:
        for prompt in prompts:
            if prompt.negative_points and not prompt.shows_object:
                raise UsageError(f"{prompt.origin}: this model takes no lone negative click. Add one on the object.")
    request.destination.protect([file for prompt in prompts for file in prompt.files])
    request.destination.require_free(expected_files(config.predict.formats, clip))
    prompted = by_time(prompts)
    with open_writers(config.predict.formats, request.output, clip) as writers:
        for time, frame, labels in track_both_ways(tracker, clip, prompts, config.predict.backward):
            for write in writers:
                write(time, frame, labels)
            if time in prompted:
                write_picture(
                    request.output / "prompts" / f"{clip.name(time)}.jpg", draw_prompts(frame, labels, prompted[time])
                )
                _warn_of_empty_results(labels, prompted[time])


def _warn_of_empty_results(labels: np.ndarray, prompts: Sequence[Prompt]) -> None:
    for prompt in prompts:
        if (prompt.box or prompt.points) and prompt.id not in object_ids(labels):
            log.warning("%s: the model finds no object there. Try a box, or more clicks.", prompt.origin)


def _predict_set(tracker: Tracker, data_set: DataSet, request: Request) -> None:
    """Writes the masks in the benchmark's layout, and the archive that its scorer takes."""
    for name, reason in data_set.unusable.items():
        raise UsageError(f"Cannot predict on {name}: {reason}")
    layout = Path("Annotations", "480p" if data_set.kind == "davis" else "")
    layout_in_archive = Path() if data_set.kind in _ARCHIVED_WITHOUT_FOLDER else layout
    names = [f"{layout.as_posix()}/{video.name}/{name}.png" for video in data_set.videos for name in video.frame_names]
    request.destination.require_free([_SUBMISSION, *names])

    frame_seconds: list[float] = []
    progress = tqdm(total=len(names), unit="frame", disable=None)
    with progress, ZipFile(request.output / _SUBMISSION, "w", ZIP_DEFLATED) as submission:
        for video in data_set.videos:
            for time, labels in enumerate(track_video(tracker, video, frame_seconds)):
                file = Path(video.name, f"{video.frame_names[time]}.png")
                if video.submitted:
                    write_mask(request.output / "all_frames" / layout / file, labels, BENCHMARK_PALETTE)
                if time in video.submitted or not video.submitted:
                    write_mask(request.output / layout / file, labels, BENCHMARK_PALETTE)
                    submission.write(request.output / layout / file, layout_in_archive / file)
                progress.update()
    if frame_seconds:
        log.info("Tracked %.1f frames per second.", 1 / np.median(frame_seconds))
