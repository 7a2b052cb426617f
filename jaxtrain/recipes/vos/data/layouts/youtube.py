"""The layout of YouTube-VOS."""

from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.images import list_frames
from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.data.layouts.names import missing_split_error, require_plain_name
from jaxtrain.recipes.vos.data.videos import Listing, pair_by_name


def list_youtube(root: Path, youtube: ConfigDict, split: str, training: bool) -> list[Listing]:
    if not any(root.glob("*/meta.json")):
        root = root / str(youtube.year)
    meta_files = {path.parent.name: path for path in sorted(root.glob("*/meta.json"))}
    if not meta_files:
        raise UsageError(f"There is no YouTube-VOS {youtube.year} in {root.parent}. Set data.youtube.year.")
    folder_name = "valid" if split == "val" and split not in meta_files else split
    if folder_name not in meta_files:
        raise missing_split_error(root, split, list(meta_files))
    meta_file = meta_files[folder_name]

    min_frames = 2 if training else 1  # Training on an object needs a reference frame and a frame to predict.
    all_frames = youtube.all_frames and not training
    listings = []
    for name, frames_by_object in _read_youtube_meta(meta_file).items():
        if usable := [frames for frames in frames_by_object if len(frames) >= min_frames]:
            listings.append(_list_youtube_video(meta_file, name, usable, all_frames))
    return listings


def _read_youtube_meta(meta_file: Path) -> dict[str, list[list[str]]]:
    """Returns, for each video by name, the sorted names of the frames of each of its objects."""
    videos = {}
    try:
        for name, video in read_json(meta_file)["videos"].items():
            require_plain_name(name, meta_file)
            videos[name] = [sorted(entry["frames"]) for entry in video["objects"].values()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{meta_file} does not map videos to objects to frames, as YouTube-VOS does ({error!r})."
        ) from error
    return videos


def _list_youtube_video(meta_file: Path, name: str, frames_by_object: list[list[str]], all_frames: bool) -> Listing:
    """Lists the frames that meta.json names and, with `all_frames`, those between them, which are not submitted."""
    split_folder = meta_file.parent
    frame_root = split_folder.with_name(f"{split_folder.name}_all_frames") if all_frames else split_folder
    frame_folder = frame_root / "JPEGImages" / name
    frames = list_frames(frame_folder)
    listed = {stem for stems in frames_by_object for stem in stems}
    if missing := listed - {frame.stem for frame in frames}:
        raise UsageError(f"{meta_file} lists frame {min(missing)} of {name!r}, but it is not in {frame_folder}.")
    left_out = {frame.stem for frame in frames}
    if all_frames:
        first, last = min(listed), max(listed)
        frames = [frame for frame in frames if first <= frame.stem <= last]
    else:
        frames = [frame for frame in frames if frame.stem in listed]
    left_out -= {frame.stem for frame in frames}

    masks = list_frames(split_folder / "Annotations" / name)
    listing = pair_by_name(name, frames, [mask for mask in masks if mask.stem not in left_out])
    time_by_stem = {frame.stem: time for time, frame in enumerate(frames)}
    given = sorted({time_by_stem[stems[0]] for stems in frames_by_object})
    for time in given:
        if time not in listing.masks:
            raise UsageError(
                f"In {meta_file}, an object of {name!r} starts at frame {frames[time].stem}, which has no mask."
            )
    submitted = sorted(time_by_stem[stem] for stem in listed) if all_frames else ()
    return listing._replace(given=given, submitted=submitted)
