"""Telling the layouts apart."""

from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.images import list_files
from jaxtrain.recipes.vos.data.layouts import cvat, davis, folders, sav, youtube
from jaxtrain.recipes.vos.data.videos import Catalogue

# The original code keeps each data set in a folder of this name, side by side.
SET_FOLDERS = {"davis": "DAVIS", "youtube": "YTB", "static": "Static"}


def list_catalogue(root: Path, data: ConfigDict, split: str, training: bool) -> Catalogue:
    """Lists one split or, if the data has none, all of it."""
    if cvat.is_export(root):
        return cvat.list_export(root, data, split)
    if (root / "ImageSets").is_dir():
        if list_files(root / "ImageSets", (".txt",)) and not any(root.glob("ImageSets/*/*.txt")):
            return Catalogue("vost", davis.list_vost(root, split))
        listings = davis.list_davis(root, data.davis, split)
        return Catalogue("davis", listings, one_object=davis.is_davis_2016(root, data.davis))
    if any(root.glob("*/meta.json")) or any(root.glob("20??/*/meta.json")):
        return Catalogue("youtube", youtube.list_youtube(root, data.youtube, split, training))

    folder, has_splits = folders.find_split_folder(root, data, split), bool(folders.split_folders(root, data))
    if listings := sav.list_sav(folder, merge_objects=training):
        return Catalogue("sav", listings, also_trained_on=not has_splits)
    kind, listings = _benchmark_in(folder), folders.list_videos(folder)
    if kind != "folders" and training and has_splits:  # Reading all of a benchmark's masks would delay each start.
        listings = [listing._replace(given=sorted(listing.masks)[:1]) for listing in listings]
    return Catalogue(kind, listings, also_trained_on=not has_splits)


def _benchmark_in(folder: Path) -> str:
    """A split of LVOS or MOSE is laid out like a user's own folder, but its server wants a certain archive."""
    if not (folder / "JPEGImages").is_dir():
        return "folders"
    if any(folder.glob("*_meta.json")):
        return "lvos"
    has_meta = any((parent / f"meta_{folder.name}.json").is_file() for parent in (folder, folder.parent))
    return "mose" if has_meta or folder.name == "valid" else "folders"
