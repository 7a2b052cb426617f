"""Listing the files of each video in the layouts of DAVIS, of YouTube-VOS and of a user's own folders."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from ml_collections import ConfigDict

from jaxtrain.data.images import File, list_files, list_folders, list_frames
from jaxtrain.data.splits import HELD_OUT_SPLITS, resolve_split_name
from jaxtrain.data.text import read_json, read_text
from jaxtrain.data.video_files import VIDEO_SUFFIXES, FrameOfVideo, VideoFile
from jaxtrain.errors import NothingToScore, UsageError, join_first_few, unknown_name_error
from jaxtrain.recipes.vos.data.videos import Listing, pair_by_name

# The original code keeps each data set in a folder of this name, side by side.
SET_FOLDERS = {"davis": "DAVIS", "youtube": "YTB", "static": "Static"}
_FRAME_FOLDERS = ("jpegimages", "frames", "images")
MASK_FOLDERS = ("annotations", "masks", "ground_truth_mask")
LABEL_RECORDS = "model-labelled"  # In this folder, `--mode=label` records how it made each video's masks.
_SPLIT_ALIASES = {"training": "train", "testing": "test"}


def detect_layout(root: Path) -> str:
    """Returns `davis`, `youtube` or `folders`."""
    if (root / "ImageSets").is_dir():
        return "davis"
    if any(root.glob("*/meta.json")) or any(root.glob("20??/*/meta.json")):
        return "youtube"
    return "folders"


def list_videos(root: Path, data: ConfigDict, split: str, training: bool) -> list[Listing]:
    layout = detect_layout(root)
    if layout == "davis":
        return _list_davis(root, data.davis, split)
    if layout == "youtube":
        return _list_youtube(root, data.youtube, split, training)
    return _list_user_folders(root, data, split)


def _missing_split_error(root: Path, split: str, available: list[str]) -> UsageError:
    """Returns the error for a split that the data lacks. Training can go on without the default one, `val`."""
    error = unknown_name_error(f"split of {root}", split, available)
    return NothingToScore(*error.args) if split == "val" else error


def _require_plain_name(name: str, origin: Path) -> None:
    """Rejects a video's name that is a path, because it also names an output folder and could lead outside it."""
    if PurePath(name).name != name or name == "..":
        raise UsageError(f"{origin} lists {name!r}, which is not the name of a video's folder.")


def is_davis_2016(root: Path, davis: ConfigDict) -> bool:
    return davis.year == 2016 or not (root / "ImageSets" / str(davis.year)).is_dir()


def _list_davis(root: Path, davis: ConfigDict, split: str) -> list[Listing]:
    frame_root = root / "JPEGImages"
    resolution = davis.resolution
    if resolution != "480p" and not (frame_root / resolution).is_dir() and (frame_root / "1080p").is_dir():
        resolution = "1080p"  # DAVIS 2016 has this name for the full resolution.
    split_file = _find_davis_split_file(root, davis.year, resolution, split)

    listings = []
    for name in _read_davis_video_names(split_file):
        _require_plain_name(name, split_file)
        mask_folder = root / "Annotations" / resolution / name
        frame_folder = frame_root / resolution / name
        masks = list_frames(mask_folder)
        frames = list_frames(frame_folder) if frame_root.is_dir() else masks  # Scoring works without the frames.
        listing = pair_by_name(name, frames, masks)
        if not listing.masks:
            problem = f"{mask_folder} has no mask of its frames" if frames else f"{frame_folder} has no frames"
            raise UsageError(f"{split_file} lists {name!r}, but {problem}.")
        listings.append(listing._replace(given=[min(listing.masks)]))
    return listings


def _find_davis_split_file(root: Path, year: int, resolution: str, split: str) -> Path:
    # DAVIS 2017 keeps its split files in a folder named after the year, and DAVIS 2016 after the resolution.
    for folder in (str(year), resolution):
        split_files = {path.stem: path for path in sorted((root / "ImageSets" / folder).glob("*.txt"))}
        if split in split_files:
            return split_files[split]
        if split_files:
            raise _missing_split_error(root, split, list(split_files))
    raise UsageError(f"{root} has no list of videos: expected ImageSets/{year}/{split}.txt.")


def _read_davis_video_names(split_file: Path) -> list[str]:
    """Returns the videos in a split file, whose lines are names (2017) or the paths of a frame and its mask (2016)."""
    lines = [line.strip() for line in read_text(split_file).splitlines() if line.strip()]
    if not lines:
        raise UsageError(f"{split_file} lists no videos.")
    names = [PurePath(line.split()[0]).parent.name if "JPEGImages/" in line else line for line in lines]
    return list(dict.fromkeys(names))


def _list_youtube(root: Path, youtube: ConfigDict, split: str, training: bool) -> list[Listing]:
    if not any(root.glob("*/meta.json")):
        root = root / str(youtube.year)
    meta_files = {path.parent.name: path for path in sorted(root.glob("*/meta.json"))}
    if not meta_files:
        raise UsageError(f"There is no YouTube-VOS {youtube.year} in {root.parent}. Set data.youtube.year.")
    folder_name = "valid" if split == "val" and split not in meta_files else split
    if folder_name not in meta_files:
        raise _missing_split_error(root, split, list(meta_files))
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
            _require_plain_name(name, meta_file)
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
    if all_frames:
        first, last = min(listed), max(listed)
        frames = [frame for frame in frames if first <= frame.stem <= last]
    else:
        frames = [frame for frame in frames if frame.stem in listed]

    listing = pair_by_name(name, frames, list_frames(split_folder / "Annotations" / name))
    time_by_stem = {frame.stem: time for time, frame in enumerate(frames)}
    given = sorted({time_by_stem[stems[0]] for stems in frames_by_object})
    for time in given:
        if time not in listing.masks:
            raise UsageError(
                f"In {meta_file}, an object of {name!r} starts at frame {frames[time].stem}, which has no mask."
            )
    submitted = sorted(time_by_stem[stem] for stem in listed) if all_frames else ()
    return listing._replace(given=given, submitted=submitted)


def _find_frames_and_masks(folder: Path) -> tuple[Path, Path] | None:
    """Returns the subfolders of frames and of masks, if the folder has both under one of their usual names."""
    subfolders = {path.name.lower(): path for path in list_folders(folder)}
    frame_folders = [subfolders[name] for name in _FRAME_FOLDERS if name in subfolders]
    mask_folders = [subfolders[name] for name in MASK_FOLDERS if name in subfolders]
    return (frame_folders[0], mask_folders[0]) if frame_folders and mask_folders else None


def _is_single_video(folder: Path) -> bool:
    frames_and_masks = _find_frames_and_masks(folder)
    return bool(frames_and_masks and list_frames(frames_and_masks[0]))


def split_folders(root: Path, data: ConfigDict) -> dict[str, Path]:
    """Returns the folders of a user's splits by name, or nothing if `root` has no held-out one beside `train/`."""
    folders = {path.name: path for path in list_folders(root)}
    if {"train", "val"} <= folders.keys():
        return folders
    if data.split_version == 1:  # Runs of that version knew no other names, and must keep their split when they resume.
        return {}
    by_standard_name = {_SPLIT_ALIASES.get(name.lower(), name.lower()): path for name, path in folders.items()}
    if "train" not in by_standard_name or by_standard_name.keys().isdisjoint(HELD_OUT_SPLITS):
        return {}
    other_folders = [path for name, path in by_standard_name.items() if name not in ("train", *HELD_OUT_SPLITS)]
    if loose_videos := [path.name for path in other_folders if _is_single_video(path)]:
        raise UsageError(
            f"{root} has folders named like splits beside the videos {join_first_few(loose_videos)}. "
            "Move those videos into a split, or rename the folders that are single videos."
        )
    return folders | by_standard_name


def _list_user_folders(root: Path, data: ConfigDict, split: str) -> list[Listing]:
    folder = _find_split_folder(root, data, split)
    listings = {
        name: pair_by_name(name, list_frames(frames), list_frames(masks))
        for name, (frames, masks) in find_video_folders(folder).items()
    }
    video_files = find_video_files(folder)
    with_frames = {name: listing for name, listing in listings.items() if listing.frames}
    # Beside folders of frames, a video file without masks is a stray one, such as an overlay.
    from_files = {
        name: _list_video_file(name, file, masks)
        for name, (file, masks) in video_files.items()
        if name not in with_frames and (masks or not with_frames)
    }
    if not (listings or from_files):
        raise UsageError(
            f"data.root={folder} holds no videos. Expected frames/<video>/ beside masks/<video>/, or <video>/frames/ "
            "beside <video>/masks/, or <video>.mp4 beside <video>/, or the layout of DAVIS or YouTube-VOS."
        )
    if video_files and not with_frames and not any(masks for _, masks in video_files.values()):
        raise UsageError(f"The videos in data.root={folder} have no masks. --mode=label makes them.")
    return list((with_frames | from_files if from_files else listings).values())


def _list_video_file(name: str, file: Path, masks: Path | None) -> Listing:
    """Masks are named by their frames' numbers, from 0. A lone mask is the first frame's."""
    video = VideoFile(file)
    frames = [FrameOfVideo(video, index) for index in range(video.length)]
    if masks and masks.is_file():
        return Listing(name, frames, {0: masks})
    numbered: dict[int, File] = {}
    for mask in list_frames(masks) if masks else ():
        if not (mask.stem.isdecimal() and int(mask.stem) < len(frames)):
            raise UsageError(f"{mask} is named after no frame of {file}, whose frames are 0 to {len(frames) - 1}.")
        if numbered.setdefault(int(mask.stem), mask) != mask:
            raise UsageError(f"{mask} and {numbered[int(mask.stem)]} are masks of the same frame. Remove one.")
    return Listing(name, frames, numbered)


def footage_folders(root: Path) -> list[Path]:
    """Returns `root`, and those of its subfolders whose names say that they hold videos or frames."""
    return [root, *(path for path in list_folders(root) if path.name.lower() in ("videos", *_FRAME_FOLDERS))]


def find_video_files(root: Path) -> dict[str, tuple[Path, Path | None]]:
    """Returns each video file and its masks, if it has any, by the video's name."""
    videos: dict[str, tuple[Path, Path | None]] = {}
    for file in (file for folder in footage_folders(root) for file in list_files(folder, VIDEO_SUFFIXES)):
        if file.stem in videos:
            raise UsageError(f"{file} and {videos[file.stem][0]} are both the video {file.stem!r}. Rename one.")
        videos[file.stem] = file, find_masks_beside(root, file.stem)
    return videos


def find_masks_beside(root: Path, name: str, own_folder: bool = True) -> Path | None:
    """Returns a video's folder of masks or its lone mask: `NAME/` or `NAME.png`, in `masks/` or in `root`.

    Without `own_folder`, `root/NAME/` holds the video's frames.
    """
    mask_roots = [path for path in map(root.joinpath, _spellings(MASK_FOLDERS)) if path.is_dir()]
    folders = [parent / name for parent in (*mask_roots, *([root] if own_folder else []))]
    files = [parent / f"{name}{suffix}" for parent in (*mask_roots, root) for suffix in (".png", ".PNG")]
    return next((path for path in (*folders, *files) if path.is_file() or list_frames(path)), None)


def _spellings(names: Sequence[str]) -> list[str]:
    return [spelling for name in names for spelling in (name, name.capitalize(), name.upper())]


def _find_split_folder(root: Path, data: ConfigDict, split: str) -> Path:
    """Returns the folder that holds a split's videos or, if the data has no splits, all videos."""
    if splits := split_folders(root, data):
        name = resolve_split_name(split, splits.get, data.train_split)
        if name is None:
            raise _missing_split_error(root, split, list(splits))
        return splits[name]
    train_folder = root / "train"
    if list_folders(root) == [train_folder] and not _is_single_video(train_folder):
        return train_folder
    return root


def find_video_folders(root: Path) -> dict[str, tuple[Path, Path]]:
    """Returns each video's folders of frames and of masks, by its name.

    They are `<video>/frames/` and `<video>/masks/`, or `frames/<video>/` and `masks/<video>/`, or, for a single video,
    just `frames/` and `masks/`.
    """
    shared_folders = _find_frames_and_masks(root)
    if shared_folders is None:
        return {path.name: folders for path in list_folders(root) if (folders := _find_frames_and_masks(path))}
    frame_root, mask_root = shared_folders
    if (frame_root / "480p").is_dir():
        frame_root, mask_root = frame_root / "480p", mask_root / "480p"
    videos = {path.name: (path, mask_root / path.name) for path in list_folders(frame_root)}
    return videos or {root.resolve().name: (frame_root, mask_root)}
