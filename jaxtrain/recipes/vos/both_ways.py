"""Tracking a clip forwards from its prompts, and backwards from each object's first one."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from jaxtrain.data.ahead import prefetch
from jaxtrain.data.clip import Clip
from jaxtrain.data.masks import write_mask
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.prompts.prompt import Prompt, by_time, track_arguments
from jaxtrain.recipes.vos.tracker import Tracker

Tracked = tuple[int, np.ndarray, np.ndarray]  # The time, the RGB frame and the labels (H, W).
Review = Callable[[Tracker, np.ndarray], np.ndarray]  # May change the labels of a frame that has no prompt.


def track_both_ways(
    tracker: Tracker, clip: Clip, prompts: Sequence[Prompt], backward: bool = True, review: Review | None = None
) -> Iterator[Tracked]:
    """Yields every frame in order. The prompts are sorted by time.

    Each object starts at the first prompt that shows it. The backward pass runs first, with a memory of its own,
    and leaves its labels on the disk. Where both passes claim a pixel, the forward one wins.
    """
    starts = {prompt.id: prompt.time for prompt in reversed(prompts) if prompt.shows_object}
    late = by_time(prompt for prompt in prompts if backward and starts[prompt.id] >= max(prompt.time, 1))
    onward = by_time(prompt for prompt in prompts if prompt.time >= starts[prompt.id])
    with tempfile.TemporaryDirectory(prefix="jaxtrain-") as scratch:
        if late:
            last = max(late)
            frames = zip(range(last, -1, -1), clip.frames_backward(last), strict=True)
            for time, _, labels in tqdm(
                _track(tracker, clip, frames, late, review), "Backwards", last + 1, unit="frame", disable=None
            ):
                write_mask(Path(scratch, f"{time}.png"), labels)
        time = -1
        forward = _track(tracker, clip, enumerate(clip.frames()), onward, review)
        for time, frame, labels in tqdm(forward, total=clip.length, unit="frame", disable=None):
            if time < max(late, default=0):
                earlier = np.asarray(Image.open(Path(scratch, f"{time}.png")))
                not_yet_given = [label for label, start in starts.items() if start > time]
                labels = np.where((labels == 0) & np.isin(earlier, not_yet_given), earlier, labels)
            yield time, frame, labels
    if prompts[-1].time > time:
        raise UsageError(f"{prompts[-1].origin} is for frame {prompts[-1].time}, but {clip.path} ends at frame {time}.")


def _track(
    tracker: Tracker,
    clip: Clip,
    frames: Iterable[tuple[int, np.ndarray]],
    prompts: Mapping[int, Sequence[Prompt]],
    review: Review | None,
) -> Iterator[Tracked]:
    def track(timed_frame: tuple[int, np.ndarray]) -> Tracked:
        time, frame = timed_frame
        try:
            labels = tracker.track(frame, **track_arguments(prompts.get(time, ()), clip.size))
        except UsageError as error:
            raise UsageError(f"Frame {clip.name(time)} of {clip.path}: {error}") from error
        is_predicted = tracker.ids and time not in prompts
        return time, frame, review(tracker, labels) if review and is_predicted else labels

    tracker.reset(frame_count=clip.length)
    return prefetch(map(track, prefetch(frames)))
