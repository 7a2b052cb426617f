"""Finding the videos that `data.root` holds."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.images import list_images, read_frame, read_mask
from jaxtrain.errors import UsageError, unknown
from jaxtrain.recipes.vos.videos import GeneratedVideos, Video, file_video

_TRAINING_SCENES = 100_000


def training_videos(data: ConfigDict) -> Sequence[Video]:
    return _davis(data, data.train_split) if data.root else GeneratedVideos(data.scenes, "train", _TRAINING_SCENES)


def held_out_videos(data: ConfigDict, need_frames: bool = True) -> Sequence[Video]:
    if data.root:
        return _davis(data, data.split, need_frames)
    return GeneratedVideos(data.scenes, data.split, data.scenes.held_out)


def _davis(data: ConfigDict, split: str, need_frames: bool = True) -> list[Video]:
    root = Path(data.root).expanduser()
    if not root.is_dir():
        raise UsageError(f"data.root={data.root} is not a folder.")
    root = root / "DAVIS" if (root / "DAVIS").is_dir() else root
    lists = {path.stem: path for path in sorted((root / "ImageSets" / "2017").glob("*.txt"))}
    if not lists:
        raise UsageError(
            f"data.root={data.root} holds no DAVIS data set: expected ImageSets/2017/{split}.txt, "
            "JPEGImages/480p/<video>/ and Annotations/480p/<video>/."
        )
    if split not in lists:
        raise unknown(f"split of {root}", split, lists)
    names = lists[split].read_text(encoding="utf-8-sig", errors="replace").split()
    if not names:
        raise UsageError(f"{lists[split]} lists no videos.")

    readers = [lru_cache(data.cached_frames)(read) for read in (read_frame, read_mask)]
    videos = []
    for name in names:
        frame_folder, mask_folder = root / "JPEGImages" / "480p" / name, root / "Annotations" / "480p" / name
        masks = list_images(mask_folder)
        frames = list_images(frame_folder) if need_frames else masks
        positions = {path.stem: position for position, path in enumerate(frames)}
        labelled = {positions[path.stem]: path for path in masks if path.stem in positions}
        if not labelled:
            lack = (
                f"{frame_folder} has no frames" if masks and not frames else f"{mask_folder} has no masks of its frames"
            )
            raise UsageError(f"{lists[split]} lists {name!r}, but {lack}.")
        videos.append(file_video(name, frames, labelled, *readers))
    return videos
