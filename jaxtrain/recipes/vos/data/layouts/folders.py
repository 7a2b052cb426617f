"""A user's own videos: folders of frames or video files, beside their masks, with or without splits."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.clip import open_clip
from jaxtrain.data.image_stacks import is_stack
from jaxtrain.data.images import list_files, list_folders, list_frames
from jaxtrain.data.splits import HELD_OUT_SPLITS, resolve_split_name
from jaxtrain.data.video_files import VIDEO_SUFFIXES
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.recipes.vos.data.layouts.labelme import list_labelme_video
from jaxtrain.recipes.vos.data.layouts.names import missing_split_error
from jaxtrain.recipes.vos.data.videos import Listing, pair_by_name
from jaxtrain.recipes.vos.prompts.masks import masks_by_time

log = logging.getLogger(__name__)
_FRAME_FOLDERS = ("jpegimages", "frames", "images")
# The last four are those of CVAT's and LabelMe's exports. Masks of objects are preferred to masks of classes.
MASK_FOLDERS = (
    "annotations",
    "masks",
    "ground_truth_mask",
    "segmentationobject",
    "segmentationobjectpng",
    "segmentationclass",
    "segmentationclasspng",
)
LABEL_RECORDS = "model-labelled"  # In this folder, `--mode=label` records how it made each video's masks.
_SPLIT_ALIASES = {"training": "train", "testing": "test", "sav_train": "train", "sav_val": "val", "sav_test": "test"}
_STACK_SUFFIXES = (".tif", ".tiff", ".webp")


def standard_split_name(name: str) -> str:
    return _SPLIT_ALIASES.get(name.lower(), name.lower())


def find_frames_and_masks(folder: Path) -> tuple[Path, Path] | None:
    """Returns the subfolders of frames and of masks, if the folder has both under one of their usual names."""
    subfolders = {path.name.lower(): path for path in list_folders(folder)}
    frame_folders = [subfolders[name] for name in _FRAME_FOLDERS if name in subfolders]
    mask_folders = [subfolders[name] for name in MASK_FOLDERS if name in subfolders]
    if not (frame_folders and mask_folders):
        return None
    # An export may also have folders of these names for its XML files or NumPy arrays.
    with_images = (path for path in mask_folders if list_folders(path) or list_frames(path))
    return frame_folders[0], next(with_images, mask_folders[0])


def _is_single_video(folder: Path) -> bool:
    frames_and_masks = find_frames_and_masks(folder)
    return bool(frames_and_masks and list_frames(frames_and_masks[0]))


def split_folders(root: Path, data: ConfigDict) -> dict[str, Path]:
    """Returns the folders of a user's splits by name, or nothing if `root` has no held-out one beside `train/`."""
    folders = {path.name: path for path in list_folders(root)}
    if {"train", "val"} <= folders.keys():
        return folders
    if data.split_version == 1:  # Runs of that version knew no other names, and must keep their split when they resume.
        return {}
    by_standard_name = {standard_split_name(name): path for name, path in folders.items()}
    if "train" not in by_standard_name or by_standard_name.keys().isdisjoint(HELD_OUT_SPLITS):
        return {}
    other_folders = [path for name, path in by_standard_name.items() if name not in ("train", *HELD_OUT_SPLITS)]
    if loose_videos := [path.name for path in other_folders if _is_single_video(path)]:
        raise UsageError(
            f"{root} has folders named like splits beside the videos {join_first_few(loose_videos)}. "
            "Move those videos into a split, or rename the folders that are single videos."
        )
    return folders | by_standard_name


def list_videos(folder: Path) -> list[Listing]:
    """Lists the videos of one split. A video's folder of frames is preferred to a file of the same name."""
    in_folders = {
        name: pair_by_name(name, list_frames(frames), list_frames(masks))
        for name, (frames, masks) in find_video_folders(folder).items()
    }
    files = find_video_files(folder)
    # In `frames/`, a subfolder without frames may hold the masks of the video file beside it.
    listings = {name: listing for name, listing in in_folders.items() if listing.frames or not files}
    # Beside folders of frames, a video file without masks is a stray one, such as an overlay.
    files = {name: found for name, found in files.items() if name not in listings and (found[1] or not listings)}
    if any(masks for _, masks in files.values()):
        listings |= {name: _list_video_file(name, file, masks) for name, (file, masks) in files.items()}
    listings = listings or _list_labelme_videos(folder)
    if files and not listings:
        raise UsageError(f"The videos in data.root={folder} have no masks. --mode=label makes them.")
    if not listings:
        raise UsageError(
            f"data.root={folder} holds no videos. Expected frames/<video>/ beside masks/<video>/, or <video>/frames/ "
            "beside <video>/masks/, or <video>.mp4 beside <video>/, or frames beside LabelMe's files, or the layout of "
            "DAVIS, YouTube-VOS, MOSE, LVOS, VOST, SA-V or CVAT's segmentation masks."
        )
    _report_masks_without_video(folder, listings.keys())
    return list(listings.values())


def _list_video_file(name: str, file: Path, masks: Path | None) -> Listing:
    clip = open_clip(file)
    return Listing(name, clip.files, masks_by_time(masks, clip) if masks else {})


def _list_labelme_videos(root: Path) -> dict[str, Listing]:
    folders = {path.name: path for path in list_folders(root)} | {root.resolve().name: root}
    return {name: listing for name, folder in folders.items() if (listing := list_labelme_video(name, folder))}


def _report_masks_without_video(root: Path, videos: Collection[str]) -> None:
    mask_roots = [path for path in list_folders(root) if path.name.lower() in MASK_FOLDERS]
    folders = (folder for mask_root in mask_roots for folder in list_folders(mask_root))
    if strays := [str(folder) for folder in folders if folder.name not in videos and list_frames(folder)]:
        log.warning("%d folders of masks have no video, and are left out: %s.", len(strays), join_first_few(strays))


def footage_folders(root: Path) -> list[Path]:
    """Returns `root`, and those of its subfolders whose names say that they hold videos or frames."""
    return [root, *(path for path in list_folders(root) if path.name.lower() in ("videos", *_FRAME_FOLDERS))]


def find_video_files(root: Path) -> dict[str, tuple[Path, Path | None]]:
    """Returns each video file and its masks, if it has any, by the video's name."""
    videos: dict[str, tuple[Path, Path | None]] = {}
    for file in (file for folder in footage_folders(root) for file in _list_video_files(folder)):
        if file.stem in videos:
            raise UsageError(f"{file} and {videos[file.stem][0]} are both the video {file.stem!r}. Rename one.")
        videos[file.stem] = file, find_masks_beside(root, file.stem)
    return videos


def _list_video_files(folder: Path) -> list[Path]:
    return [*list_files(folder, VIDEO_SUFFIXES), *filter(is_stack, list_files(folder, _STACK_SUFFIXES))]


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


def find_split_folder(root: Path, data: ConfigDict, split: str) -> Path:
    """Returns the folder that holds a split's videos or, if the data has no splits, all videos."""
    if splits := split_folders(root, data):
        name = resolve_split_name(split, splits.get, data.train_split)
        if name is None:
            raise missing_split_error(root, split, list(splits))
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
    shared_folders = find_frames_and_masks(root)
    if shared_folders is None:
        return {path.name: folders for path in list_folders(root) if (folders := find_frames_and_masks(path))}
    frame_root, mask_root = shared_folders
    if (frame_root / "480p").is_dir():
        frame_root, mask_root = frame_root / "480p", mask_root / "480p"
    videos = {path.name: (path, mask_root / path.name) for path in list_folders(frame_root)}
    return videos or {root.resolve().name: (frame_root, mask_root)}
