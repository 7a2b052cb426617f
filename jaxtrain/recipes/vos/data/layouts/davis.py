"""The layouts of DAVIS and VOST, in which `ImageSets/` lists the videos of each split."""

from pathlib import Path, PurePath

from ml_collections import ConfigDict

from jaxtrain.data.images import list_files, list_frames
from jaxtrain.data.text import read_lines
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.data.layouts.names import missing_split_error, require_plain_name
from jaxtrain.recipes.vos.data.videos import Listing, pair_by_name


def is_davis_2016(root: Path, davis: ConfigDict) -> bool:
    return davis.year == 2016 or not (root / "ImageSets" / str(davis.year)).is_dir()


def list_davis(root: Path, davis: ConfigDict, split: str) -> list[Listing]:
    frame_root = root / "JPEGImages"
    resolution = davis.resolution
    if resolution != "480p" and not (frame_root / resolution).is_dir() and (frame_root / "1080p").is_dir():
        resolution = "1080p"  # DAVIS 2016 has this name for the full resolution.
    split_file = _find_davis_split_file(root, davis.year, resolution, split)
    return _list_videos(root, split_file, resolution)


def list_vost(root: Path, split: str) -> list[Listing]:
    split_files = {path.stem: path for path in list_files(root / "ImageSets", (".txt",))}
    if split not in split_files:
        raise missing_split_error(root, split, list(split_files))
    return _list_videos(root, split_files[split], resolution="")


def _list_videos(root: Path, split_file: Path, resolution: str) -> list[Listing]:
    frame_root = root / "JPEGImages"
    listings = []
    for name in _read_davis_video_names(split_file):
        require_plain_name(name, split_file)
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
            raise missing_split_error(root, split, list(split_files))
    raise UsageError(f"{root} has no list of videos: expected ImageSets/{year}/{split}.txt.")


def _read_davis_video_names(split_file: Path) -> list[str]:
    """Returns the videos in a split file, whose lines are names (2017) or the paths of a frame and its mask (2016)."""
    lines = read_lines(split_file)
    if not lines:
        raise UsageError(f"{split_file} lists no videos.")
    names = [PurePath(line.split()[0]).parent.name if "JPEGImages/" in line else line for line in lines]
    return list(dict.fromkeys(names))
