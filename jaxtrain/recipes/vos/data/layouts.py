"""Which files make up the videos of DAVIS, of YouTube-VOS and of a user's own folders."""

from pathlib import Path, PurePath

from ml_collections import ConfigDict

from jaxtrain.data.images import list_folders, list_frames
from jaxtrain.data.splits import HELD_OUT_SPLITS, stored_split
from jaxtrain.data.text import read_json, read_text
from jaxtrain.errors import NothingToScore, UsageError, some, unknown
from jaxtrain.recipes.vos.data.videos import Listing, by_name

# How the original names the data sets in one folder.
COLLECTION = {"davis": "DAVIS", "youtube": "YTB", "static": "Static"}
_FRAME_FOLDERS, _MASK_FOLDERS = ("jpegimages", "frames", "images"), ("annotations", "masks", "ground_truth_mask")
_SPLIT_SPELLINGS = {"training": "train", "testing": "test"}


def kind_of(root: Path) -> str:
    if (root / "ImageSets").is_dir():
        return "davis"
    return "youtube" if any(root.glob("*/meta.json")) or any(root.glob("20??/*/meta.json")) else "folders"


def list_videos(root: Path, data: ConfigDict, split: str, training: bool) -> list[Listing]:
    kind = kind_of(root)
    if kind == "youtube":
        return _youtube(root, data.youtube, split, training)
    return _davis(root, data.davis, split) if kind == "davis" else _folders(root, data, split)


def _no_such_split(root: Path, split: str, found: list[str]) -> UsageError:
    error = unknown(f"split of {root}", split, found)
    return NothingToScore(*error.args) if split == "val" else error


def _checked_name(name: str, origin: Path) -> str:
    """A video's name becomes a folder of the output, so it must not lead out of it."""
    if PurePath(name).name != name or name == "..":
        raise UsageError(f"{origin} lists {name!r}, which is not the name of a video's folder.")
    return name


def is_davis_2016(root: Path, davis: ConfigDict) -> bool:
    return davis.year == 2016 or not (root / "ImageSets" / str(davis.year)).is_dir()


def _davis(root: Path, davis: ConfigDict, split: str) -> list[Listing]:
    resolution = davis.resolution
    if resolution != "480p" and not (root / "JPEGImages" / resolution).is_dir():
        resolution = "1080p" if (root / "JPEGImages" / "1080p").is_dir() else resolution  # As 2016 names it.
    # The 2016 release lists frames under the resolution's name; the 2017 one lists videos under the year's.
    folders = (root / "ImageSets" / name for name in (str(davis.year), resolution))
    lists = next(filter(None, ({path.stem: path for path in sorted(x.glob("*.txt"))} for x in folders)), {})
    if not lists:
        raise UsageError(f"{root} has no list of videos: expected ImageSets/{davis.year}/{split}.txt.")
    if split not in lists:
        raise _no_such_split(root, split, list(lists))
    lines = [line.strip() for line in read_text(lists[split]).splitlines() if line.strip()]
    names = dict.fromkeys(PurePath(x.split()[0]).parent.name if "JPEGImages/" in x else x for x in lines)
    if not names:
        raise UsageError(f"{lists[split]} lists no videos.")

    listings = []
    for name in names:
        mask_folder = root / "Annotations" / resolution / _checked_name(name, lists[split])
        frame_folder, masks = root / "JPEGImages" / resolution / name, list_frames(mask_folder)
        frames = list_frames(frame_folder) if (root / "JPEGImages").is_dir() else masks  # Scoring needs no frames.
        listing = by_name(name, frames, masks)
        if not listing.masks:
            lack = f"{mask_folder} has no mask of its frames" if frames else f"{frame_folder} has no frames"
            raise UsageError(f"{lists[split]} lists {name!r}, but {lack}.")
        listings.append(listing._replace(given=[min(listing.masks)]))
    return listings


def _youtube(root: Path, youtube: ConfigDict, split: str, training: bool) -> list[Listing]:
    root = root if any(root.glob("*/meta.json")) else root / str(youtube.year)
    splits = {path.parent.name: path for path in sorted(root.glob("*/meta.json"))}
    if not splits:
        raise UsageError(f"There is no YouTube-VOS {youtube.year} in {root.parent}. Set data.youtube.year.")
    if (meta := splits.get("valid" if split == "val" and split not in splits else split)) is None:
        raise _no_such_split(root, split, list(splits))
    try:
        videos = {
            _checked_name(name, meta): [sorted(entry["frames"]) for entry in video["objects"].values()]
            for name, video in read_json(meta)["videos"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{meta} does not map videos to objects to frames, as YouTube-VOS does ({error!r})."
        ) from error

    listings = []
    for name, objects in videos.items():
        objects = [frames for frames in objects if len(frames) > training]
        if objects:
            listings.append(_youtube_video(meta, name, objects, youtube.all_frames and not training))
    return listings


def _youtube_video(meta: Path, name: str, objects: list[list[str]], all_frames: bool) -> Listing:
    """`objects` holds each object's frames."""
    listed = {frame for frames in objects for frame in frames}
    folder = meta.parent.with_name(meta.parent.name + "_all_frames" * all_frames) / "JPEGImages" / name
    frames = list_frames(folder)
    if missing := listed - {frame.stem for frame in frames}:
        raise UsageError(f"{meta} lists frame {min(missing)} of {name!r}, but it is not in {folder}.")
    frames = [x for x in frames if x.stem in listed or (all_frames and min(listed) < x.stem < max(listed))]

    listing = by_name(name, frames, list_frames(meta.parent / "Annotations" / name))
    positions = {frame.stem: position for position, frame in enumerate(frames)}
    given = sorted({positions[frames[0]] for frames in objects})
    if unlabelled := [frames[position].stem for position in given if position not in listing.masks]:
        raise UsageError(f"In {meta}, an object of {name!r} starts at frame {unlabelled[0]}, which has no mask.")
    return listing._replace(given=given, submitted=sorted(map(positions.__getitem__, listed)) if all_frames else ())


def _frames_and_masks(folder: Path) -> tuple[Path, Path] | None:
    inside = {path.name.lower(): path for path in list_folders(folder)}
    frames, masks = ([inside[name] for name in names if name in inside] for names in (_FRAME_FOLDERS, _MASK_FOLDERS))
    return (frames[0], masks[0]) if frames and masks else None


def split_folders(root: Path, data: ConfigDict) -> dict[str, Path]:
    """Returns the folders of a user's splits by name, or nothing if `root` has no held-out one beside `train/`."""
    folders = {path.name: path for path in list_folders(root)}
    if {"train", "val"} <= folders.keys():
        return folders
    if data.split_version == 1:
        return {}
    known = {_SPLIT_SPELLINGS.get(name.lower(), name.lower()): path for name, path in folders.items()}
    if "train" not in known or known.keys().isdisjoint(HELD_OUT_SPLITS):
        return {}
    if others := [x.name for name, x in known.items() if name not in ("train", *HELD_OUT_SPLITS) and _is_video(x)]:
        raise UsageError(
            f"{root} has folders named like splits beside the videos {some(others)}. "
            "Move those videos into a split, or rename the folders that are single videos."
        )
    return folders | known


def _is_video(folder: Path) -> bool:
    return bool((pair := _frames_and_masks(folder)) and list_frames(pair[0]))


def _folders(root: Path, data: ConfigDict, split: str) -> list[Listing]:
    """`frames/<video>/` beside `masks/<video>/`, or `<video>/frames/` beside `<video>/masks/`, or just the two."""
    if splits := split_folders(root, data):
        if (name := stored_split(split, splits.get, data.train_split)) is None:
            raise _no_such_split(root, split, list(splits))
        root = splits[name]
    elif list_folders(root) == [root / "train"] and not _is_video(root / "train"):
        root = root / "train"
    if pair := _frames_and_masks(root):
        pair = (pair[0] / "480p", pair[1] / "480p") if (pair[0] / "480p").is_dir() else pair
        videos = {path.name: (path, pair[1] / path.name) for path in list_folders(pair[0])}
        videos = videos or {root.resolve().name: pair}
    else:
        videos = {path.name: found for path in list_folders(root) if (found := _frames_and_masks(path))}
    if not videos:
        raise UsageError(
            f"data.root={root} holds no videos. Expected frames/<video>/ beside masks/<video>/, or <video>/frames/ "
            "beside <video>/masks/, or the layout of DAVIS or YouTube-VOS."
        )
    return [by_name(name, list_frames(frames), list_frames(masks)) for name, (frames, masks) in videos.items()]
