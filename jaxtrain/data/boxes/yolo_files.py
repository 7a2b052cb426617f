"""Where a YOLO data set keeps its class names, and each split's images and label files."""

import logging
import os
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from jaxtrain.data.images import PICTURE_SUFFIXES, files_by_stem, list_files, list_folders
from jaxtrain.data.numbering import require_images
from jaxtrain.data.text import read_lines, read_text
from jaxtrain.errors import UsageError, import_extra, join_first_few

log = logging.getLogger(__name__)
_log_once = cache(log.warning)  # A split is listed several times.

YAML_SUFFIXES = (".yaml", ".yml")
_IMAGE_FOLDERS = ("images/{}", "images/{}2017", "{}/images", "obj_{}_data")
_NAME_LISTS = ("obj.names", "classes.txt", "labels/classes.txt", "labels/*/classes.txt", "*/labels/classes.txt")
_NOT_SPLITS = ("path", "names", "nc", "download", "roboflow", "channels")


class LabelledFile(NamedTuple):
    name: str  # The image's path below the folder that holds all of the split.
    image: Path
    labels: Path | None


def class_names(root: Path) -> dict[int, str]:
    """Returns the name of each class number, or nothing."""
    names_by_file = {file: _parse_names(file, settings) for file, settings in _yaml_files(root).items()}
    names_by_file = {file: names for file, names in names_by_file.items() if names}
    if not names_by_file:
        files = sorted(file for pattern in _NAME_LISTS for file in _folder_of(root).glob(pattern))
        lists = {file: read_text(file).strip().splitlines() for file in files}
        names_by_file = {file: dict(enumerate(map(str.strip, lines))) for file, lines in lists.items() if lines}
    first = next(iter(names_by_file.values()), {})
    if any(names != first for names in names_by_file.values()):
        raise UsageError(f"{join_first_few(map(str, names_by_file))} name different classes. Keep one.")
    return first


def _folder_of(root: Path) -> Path:
    return root.parent if root.is_file() else root


def _yaml_files(root: Path) -> dict[Path, dict[str, Any]]:
    """Returns the settings in the files that describe the data set. `root` may be such a file."""
    if (named := root if root.is_file() else root / "data.yaml").is_file():
        settings = _read_yaml(named)
        if settings.keys().isdisjoint(("names", "train", "val", "nc")):
            raise UsageError(f"{named} gives no `names`, `train` or `val`. Fill it in, or remove it.")
        return {named: settings}
    files = list_files(root, YAML_SUFFIXES)
    return {file: settings for file in files if "names" in (settings := _read_yaml(file))}


def _read_yaml(file: Path) -> dict[str, Any]:
    yaml = import_extra("yaml", "detect", f"Reading {file}")
    try:
        # BaseLoader leaves every value a string. The other loaders would turn a class called `no` into False.
        settings = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"Cannot read {file} as YAML: {error}") from error
    return {key.lower(): value for key, value in settings.items()} if isinstance(settings, dict) else {}


def _parse_names(file: Path, settings: dict[str, Any]) -> dict[int, str]:
    if "kpt_shape" in settings:
        raise UsageError(f"{file} describes labels with keypoints. Only boxes and outlines are read.")
    names = settings.get("names", [])
    try:
        return dict(enumerate(names)) if isinstance(names, list) else dict(sorted((int(x), names[x]) for x in names))
    except (ValueError, TypeError) as error:
        raise UsageError(f"Cannot read the names in {file}: {error}") from error


def locate(root: Path, split: str) -> Path | None:
    """Returns the YAML file that says where a split is or, failing that, the split's usual folder of images."""
    entries = {file: _entries(file, settings, split) for file, settings in _yaml_files(root).items()}
    if declaring := [file for file in entries if entries[file]]:
        if any(entries[file] != entries[declaring[0]] for file in declaring):
            raise UsageError(f"{join_first_few(map(str, declaring))} differ in `{split}`. Give one as data.root.")
        return declaring[0]
    folders = (_folder_of(root) / template.format(split) for template in _IMAGE_FOLDERS)
    return next(filter(Path.is_dir, folders), None)


def _entries(file: Path, settings: dict[str, Any], split: str) -> list[str]:
    value = None if split in _NOT_SPLITS else settings.get(split.lower())
    entries = value if isinstance(value, list) else [value] if value not in (None, "", "null", "~") else []
    if not all(isinstance(entry, str) for entry in entries):
        raise UsageError(f"In {file}, `{split}` must be a folder or a text file of images, or a list of those.")
    return entries


def list_split(location: Path, split: str) -> list[LabelledFile]:
    """Lists the images at a `location` that `locate` returned."""
    sources = [location] if location.is_dir() else _declared_sources(location, split)
    pairs: dict[Path, Path | None] = {}
    folders: list[Path] = []
    for source in sources:
        listed = _pair_folder(source) if source.is_dir() else _pair_list(source, location.parent)
        pairs |= listed
        folders += [source] if source.is_dir() else {image.parent for image in listed}
    common = os.path.commonpath([os.path.abspath(folder) for folder in folders or sources])  # noqa: PTH100
    return [LabelledFile(Path(os.path.relpath(x, common)).as_posix(), x, labels) for x, labels in pairs.items()]


def _declared_sources(file: Path, split: str) -> list[Path]:
    settings = _read_yaml(file)
    path = _as_path(str(settings.get("path") or "."))
    # Ultralytics also takes a relative `path` from the working folder, and then from its own folder `datasets`.
    bases = [file.parent / path, *([path, "datasets" / path] if path.name else []), file.parent]
    return [_find(f"In {file}, `{split}`", entry, bases) for entry in _entries(file, settings, split)]


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 - This keeps a ~ that names no user.


def _find(where: str, entry: str, bases: list[Path]) -> Path:
    """Finds a path below one of the folders, also if it was written for another place.

    Roboflow writes `../train/images`, CVAT `data/images/train/a.jpg`, and a data set may have moved to this machine.
    """
    path = _as_path(entry)
    parts = PurePosixPath(path).parts
    tails = [Path(*parts[start:]) for start in range(1, len(parts)) if start == 1 or len(parts) - start > 1]
    for candidate in (base / tail for tail in (path, *tails) for base in bases):
        if os.path.exists(candidate):  # noqa: PTH110 - `Path.exists` raises an error for too long a name.
            return Path(os.path.normpath(candidate))
    raise UsageError(f"{where} names {entry!r:.200}, which is not in {bases[0]}.")


def _label_folder(image_folder: Path) -> Path:
    """As in Ultralytics, the last `images` in the path becomes `labels`."""
    parts = list(image_folder.absolute().parts)
    if "images" not in parts:
        return image_folder
    parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _pair_folder(folder: Path) -> dict[Path, Path | None]:
    """The label files are in the matching `labels` folder, or beside the images."""
    images, label_folder = files_by_stem(folder), _label_folder(folder)
    labels = files_by_stem(label_folder, (".txt",))
    labels.pop("classes", None)  # Some labelling tools save classes.txt among the label files.
    if not labels and not images.keys().isdisjoint(beside := files_by_stem(folder, (".txt",))):
        labels = {stem: file for stem, file in beside.items() if stem != "classes"}
    require_images("label files", labels, images, folder)
    if images and not labels:
        _report_missing_labels(folder, label_folder)
    return {image: labels.get(stem) for stem, image in images.items()}


def _pair_list(file: Path, root: Path) -> dict[Path, Path | None]:
    pairs = {}
    for line in read_lines(file) if file.suffix.lower() == ".txt" else [file.name]:
        if not line.lower().endswith(PICTURE_SUFFIXES):
            raise UsageError(f"{file} must list images, one in each line, and {line!r:.80} is none.")
        image = _find(str(file), line, [file.parent, root])
        candidates = (folder / f"{image.stem}.txt" for folder in (_label_folder(image.parent), image.parent))
        pairs[image] = next(filter(Path.is_file, candidates), None)
    if pairs and not any(pairs.values()):
        _report_missing_labels(image.parent, _label_folder(image.parent))
    return pairs


def _report_missing_labels(image_folder: Path, label_folder: Path) -> None:
    """A split without labels can still be predicted on. It is refused if its labels seem to have another name."""
    problem = f"{image_folder} has no label files, neither beside its images nor in the folder {label_folder}."
    siblings = list_folders(label_folder.parent) if label_folder.parent.name == "labels" else []
    if strays := [str(path) for path in siblings if not (image_folder.parent / path.name).is_dir()]:
        raise UsageError(f"{problem} There are no images for {join_first_few(strays)}. Name both folders alike.")
    _log_once(problem)
