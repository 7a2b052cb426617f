"""Pascal VOC's XML files, whose corners are pixels counted from 1."""

from pathlib import Path
from xml.etree import ElementTree

from jaxtrain.data.boxes.records import Annotated, Listing, checked_box
from jaxtrain.data.images import by_stem, list_pictures
from jaxtrain.data.text import read_text
from jaxtrain.errors import UsageError

LAYOUT = "ImageSets/Main/{0}.txt with Annotations/ and JPEGImages/, or XML files beside the images in {0}/"


def locate(root: Path, split: str) -> Path | None:
    """A split such as `VOC2007/test` is in that folder."""
    listed = (root / split).parent / "ImageSets" / "Main" / f"{Path(split).name}.txt"
    if listed.is_file():
        return listed
    return root / split if list_pictures(root / split, (".xml",)) else None


def read(root: Path, split: str, found: Path) -> Listing:
    """The categories are the names that occur, numbered from 1 in their alphabetical order."""
    folder = found if found.is_dir() else found.parents[2] / "JPEGImages"
    pictures = by_stem(folder)
    if found.is_dir():
        labels = by_stem(folder, (".xml",))  # Labelling tools write none for an image without objects.
        stems = list(pictures | labels)
    else:
        stems = [line.strip() for line in read_text(found).splitlines() if line.strip()]
        labels = {stem: folder.with_name("Annotations") / f"{stem}.xml" for stem in stems}
    images, numbers = [], dict[str, int]()
    for stem in stems:
        if stem not in pictures:
            raise UsageError(f"{found}: there is no image {stem!r} in {folder}.")
        image = Annotated(stem, pictures[stem].relative_to(folder).as_posix(), pictures[stem], [])
        images.append(_with_objects(image, labels[stem], numbers) if stem in labels else image)
    ids = {numbers[name]: rank for rank, name in enumerate(sorted(numbers), 1)}
    for image in images:
        image.boxes[:] = [box._replace(category=ids[box.category]) for box in image.boxes]
    return Listing(images, dict(enumerate(sorted(numbers), 1)))


def _with_objects(image: Annotated, file: Path, numbers: dict[str, int]) -> Annotated:
    """Adds new names to `numbers`."""
    where = str(file)
    try:
        tree = ElementTree.parse(file).getroot()
        height, width = (int(float(tree.findtext(f"size/{side}") or 0)) for side in ("height", "width"))
        for number, entry in enumerate(tree.findall("object"), 1):
            where = f"{file}, object {number}"
            x1, y1, x2, y2 = (float(_text(entry, f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax"))
            category = numbers.setdefault(_text(entry, "name"), len(numbers))
            difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            image.boxes.append(checked_box(where, (x1 - 1, y1 - 1, x2, y2), category, difficult))
    except (OSError, ValueError, LookupError, OverflowError, ElementTree.ParseError) as error:
        raise UsageError(f"Cannot read {where}: {error}") from error
    return image._replace(size=(height, width) if height and width else None)


def _text(element: ElementTree.Element, path: str) -> str:
    if not (text := (element.findtext(path) or "").strip()):
        raise ValueError(f"it has no {path}.")
    return text
