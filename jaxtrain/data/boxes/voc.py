"""The Pascal VOC annotation format: one XML file for each image, with corners as 1-based, inclusive pixel indices."""

from pathlib import Path
from xml.etree import ElementTree

from jaxtrain.data.boxes.records import AnnotatedImage, Listing, require_upright, validated_box
from jaxtrain.data.images import files_by_stem, list_pictures
from jaxtrain.data.numbering import require_images
from jaxtrain.data.text import read_lines
from jaxtrain.errors import UsageError

LAYOUT = "ImageSets/Main/{0}.txt with Annotations/ and JPEGImages/, or XML files beside the images in {0}/"


def locate(root: Path, split: str) -> Path | None:
    """Returns a split's list of images or its folder of XML files, or None. A split may be a path: `VOC2007/test`."""
    folder = root / split
    image_list = folder.parent / "ImageSets" / "Main" / f"{Path(split).name}.txt"
    if image_list.is_file():
        return image_list
    return folder if list_pictures(folder, (".xml",)) else None


def read(root: Path, split: str, location: Path) -> Listing:
    """Reads the split at `location`. The categories are the names that occur, numbered alphabetically from 1."""
    image_folder = location if location.is_dir() else location.parents[2] / "JPEGImages"
    image_files = files_by_stem(image_folder)
    if location.is_dir():
        xml_files = files_by_stem(image_folder, (".xml",))
        require_images("XML files", xml_files, image_files, image_folder)
        stems = list(image_files)  # Labelling tools write no XML file for an image without objects.
    else:
        stems = read_lines(location)
        xml_files = {stem: image_folder.with_name("Annotations") / f"{stem}.xml" for stem in stems}

    images = []
    provisional_ids: dict[str, int] = {}
    for stem in stems:
        if stem not in image_files:
            raise UsageError(f"{location}: there is no image {stem!r} in {image_folder}.")
        file = image_files[stem]
        image = AnnotatedImage(stem, file.relative_to(image_folder).as_posix(), file, [])
        if stem in xml_files:
            image = _read_annotation(image, xml_files[stem], provisional_ids)
        images.append(image)

    categories = dict(enumerate(sorted(provisional_ids), 1))
    final_ids = {provisional_ids[name]: category_id for category_id, name in categories.items()}
    for image in images:
        image.boxes[:] = [box._replace(category=final_ids[box.category]) for box in image.boxes]
    return Listing(images, categories)


def _read_annotation(image: AnnotatedImage, file: Path, category_ids: dict[str, int]) -> AnnotatedImage:
    """Returns the image with the size and the boxes in an XML file. New class names are added to `category_ids`."""
    where = str(file)
    boxes = []
    try:
        annotation = _parse_xml(file)
        height, width = (int(float(annotation.findtext(f"size/{side}") or 0)) for side in ("height", "width"))
        for number, entry in enumerate(annotation.findall("object"), 1):
            where = f"{file}, object {number}"
            x1, y1, x2, y2 = (float(_required_text(entry, f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax"))
            require_upright(where, entry.findtext("attributes/attribute[name='rotation']/value"))
            category = category_ids.setdefault(_required_text(entry, "name"), len(category_ids))
            difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            boxes.append(validated_box(where, (x1 - 1, y1 - 1, x2, y2), category, difficult))
    except (OSError, ValueError, LookupError, OverflowError, ElementTree.ParseError) as error:
        raise UsageError(f"Cannot read {where}: {error}") from error
    return image._replace(boxes=boxes, size=(height, width) if height and width else None)


def _parse_xml(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(file).getroot()
    except (ValueError, LookupError) as error:  # The parser raises these for an encoding that it does not know.
        raise UsageError(
            f"Cannot read {file}: {error}. Save it as UTF-8, and declare that in its first line."
        ) from error


def _required_text(element: ElementTree.Element, path: str) -> str:
    text = (element.findtext(path) or "").strip()
    if not text:
        raise ValueError(f"it has no {path}.")
    return text
