"""CVAT's "Segmentation mask" and "PASCAL VOC" exports, which list each subset's frames in `ImageSets/Segmentation/`."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

from ml_collections import ConfigDict

from jaxtrain.data.images import list_files, list_frames
from jaxtrain.data.splits import HELD_OUT_SPLITS, resolve_split_name
from jaxtrain.data.text import read_lines
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.recipes.vos.data.layouts.folders import find_frames_and_masks, standard_split_name
from jaxtrain.recipes.vos.data.layouts.names import missing_split_error
from jaxtrain.recipes.vos.data.videos import Catalogue, Listing, pair_by_name


def _frame_lists(root: Path) -> dict[str, Path]:
    files = list_files(root / "ImageSets" / "Segmentation", (".txt",))
    return {standard_split_name(file.stem): file for file in files}


def is_export(root: Path) -> bool:
    return bool(_frame_lists(root))


def list_export(root: Path, data: ConfigDict, split: str) -> Catalogue:
    """Subsets that are named like splits are taken as those. Otherwise each is one more video."""
    lists = _frame_lists(root)
    has_splits = "train" in lists and not lists.keys().isdisjoint(HELD_OUT_SPLITS)
    if has_splits:
        name = resolve_split_name(split, lists.get, data.train_split)
        if name is None:
            raise missing_split_error(root, split, list(lists))
        lists = {name: lists[name]}
    listings = [listing for file in lists.values() for listing in _list_subset(root, file)]
    return Catalogue("folders", listings, also_trained_on=not has_splits)


def _list_subset(root: Path, frame_list: Path) -> list[Listing]:
    """The frames of each subfolder are one video."""
    folders = find_frames_and_masks(root)
    if folders is None:
        raise UsageError(f"{root} needs JPEGImages/ and SegmentationObject/. In CVAT, export with 'Save images' on.")
    stems_by_folder = defaultdict(set)
    for path in (PurePosixPath(line.replace("\\", "/")) for line in read_lines(frame_list)):
        stems_by_folder[path.parent].add(path.name)

    listings = []
    for subfolder, stems in stems_by_folder.items():
        frames, masks = ([x for x in list_frames(folder / subfolder) if x.stem in stems] for folder in folders)
        if missing := sorted(stems - {frame.stem for frame in frames}):
            raise UsageError(f"{frame_list} lists {join_first_few(missing)}, which {folders[0] / subfolder} lacks.")
        listings.append(pair_by_name("-".join((frame_list.stem, *subfolder.parts)), frames, masks))
    return listings
