"""Reading and writing segmentation masks. Labels are uint8 (H, W): 0 is background, 1..254 are objects, 255 is void."""

import logging
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from jaxtrain.data.images import File, read_image, to_8_bits
from jaxtrain.data.playback import explain_pixel_aspect
from jaxtrain.errors import UsageError, join_first_few

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)  # Training reads each mask many times.

Colour = tuple[int, ...]

VOID = 255  # The label of the pixels that every loss ignores.
WHITE_RULES = ("auto", "object", "void")
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_PASCAL_COLOUR_COUNT = 22
_PASCAL_VOID_COLOUR = (224, 224, 192)


def _make_palettes() -> tuple[np.ndarray, np.ndarray]:
    """Returns two palettes (256, 3) that start with PASCAL VOC's colours, and go on with greys or bright hues."""
    bits = (np.arange(_PASCAL_COLOUR_COUNT)[:, None] >> np.arange(6)) & 1
    pascal = np.minimum(128 * bits[:, :3] + 64 * bits[:, 3:], 191)
    labels = np.arange(_PASCAL_COLOUR_COUNT, 256)
    greys = np.stack([labels] * 3, axis=1)
    hsv = np.stack([labels * 97 % 256, 255 - labels % 3 * 50, np.full_like(labels, 255)], axis=1).astype(np.uint8)
    bright = cv2.cvtColor(hsv[None], cv2.COLOR_HSV2RGB_FULL)[0]
    return np.vstack([pascal, greys]).astype(np.uint8), np.vstack([pascal, bright]).astype(np.uint8)


# The benchmarks' palette is nearly black from label 22 on, so masks that are meant for people use bright colours there.
BENCHMARK_PALETTE, VISIBLE_PALETTE = _make_palettes()


def _standard_colour_labels() -> dict[Colour, int]:
    """Returns the label of each PASCAL VOC colour. Some data sets store 191 where others store 192."""
    with_191 = BENCHMARK_PALETTE[:_PASCAL_COLOUR_COUNT]
    with_192 = np.where(with_191 == 191, 192, with_191)
    labels: dict[Colour, int] = {_PASCAL_VOID_COLOUR: VOID}
    for palette in (with_191, with_192):
        labels |= {tuple(colour): label for label, colour in enumerate(palette.tolist())}
    return labels


_STANDARD_LABELS = _standard_colour_labels()


def object_ids(labels: np.ndarray) -> list[int]:
    """Returns the labels that occur, other than background and void, in ascending order."""
    areas = np.bincount(labels[labels > 0], minlength=256)
    return (np.flatnonzero(areas[1:VOID]) + 1).tolist()


def palette_image(labels: np.ndarray, palette: np.ndarray = VISIBLE_PALETTE) -> Image.Image:
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(palette.tobytes())
    return image


def write_mask(path: Path, labels: np.ndarray, palette: np.ndarray = VISIBLE_PALETTE) -> None:
    """Writes an 8-bit palette PNG whose indices are the labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    palette_image(labels, palette).save(path)


@dataclass(eq=False)
class MaskReader:
    """A reader for the masks of one video, which may be palette, greyscale, 16-bit, coloured or transparent images.

    The masks of a video share the labels of their colours and the meaning of 255. The masks that are read first decide
    both, so read them once in order if they may be coloured or hold only 0 and 255.
    """

    white: str = "auto"  # Whether 255 is an `object` or `void`. With `auto` it is an object if the mask has no other.
    threshold: int = 0  # If not 0, every mask is one object: the pixels that are at least this bright, or this opaque.
    own_colours: bool = True  # Whether colours outside the DAVIS palette are accepted, and numbered as they appear.
    pixel_aspect: Fraction = Fraction(1)  # That of the video, to explain a mask of the wrong size.
    _colour_labels: dict[Colour, int] = field(default_factory=dict)
    _white_label: int | None = None
    _colours_repeat: bool = False  # Whether a palette has given one colour to several objects.

    def __call__(self, file: File, size: tuple[int, ...] | None = None) -> np.ndarray:
        """Returns the labels (H, W). With the frames' `size`, a mask that is one pixel off is padded or cropped."""
        image = read_image(file)
        if _has_benchmark_palette(image):
            labels = self._resolve_white(file, np.asarray(image))
        elif self.threshold:
            labels = _binarise(image, self.threshold)
        else:
            labels = self._resolve_white(file, self._decode(file, image))
        return labels if size is None else _fit_to_frame(file, labels, size, self.pixel_aspect)

    def _decode(self, file: File, image: Image.Image | np.ndarray) -> np.ndarray:
        """Returns the labels of a mask that lacks the benchmarks' palette, with 255 still unresolved."""
        if isinstance(image, np.ndarray):
            return _require_hard_edges(file, _from_deep_values(file, image), lossy=False)
        lossy = image.format == "JPEG"
        if image.mode == "L":
            return _require_hard_edges(file, np.asarray(image), lossy)
        pixels = _rgba_on_black(image)
        if image.mode == "P" and self._try_adopting_palette(np.asarray(image), pixels):
            return _require_hard_edges(file, np.asarray(image), lossy)
        return self._decode_colours(file, pixels, lossy)

    def _try_adopting_palette(self, indices: np.ndarray, pixels: np.ndarray) -> bool:
        """Takes a palette's indices as labels, if index 0 is the background and they agree with the earlier masks.

        An image editor may order each file's palette differently. Only the colours then identify the objects.
        """
        used_indices, first_pixels = np.unique(indices, return_index=True)
        colours = map(tuple, pixels.reshape(-1, 4)[first_pixels, :3].tolist())
        labels = dict(zip(colours, used_indices.tolist(), strict=True))
        self._colours_repeat |= len(labels) < len(used_indices)
        if self._colours_repeat:
            return True
        background_index = labels.get(_BLACK, labels.get(_WHITE, 0))
        conflicts = any(self._colour_labels.get(colour, label) != label for colour, label in labels.items())
        if background_index != 0 or conflicts:
            return False
        self._colour_labels |= labels
        return True

    def _decode_colours(self, file: File, pixels: np.ndarray, lossy: bool) -> np.ndarray:
        """Returns the labels of RGBA pixels (H, W, 4). If the video's masks are all grey, the grey levels are used."""
        packed_colours, colour_indices = np.unique(pixels.view(np.uint32)[..., 0], return_inverse=True)
        if len(packed_colours) > 256:
            raise _soft_edges_error(file, len(packed_colours))
        colour_indices = _require_hard_edges(file, colour_indices.astype(np.uint8), lossy)
        colours = [tuple(rgba[:3]) for rgba in packed_colours[:, None].view(np.uint8).tolist()]
        if len(set(colours)) < len(colours):
            raise UsageError(f"In the mask {file}, regions differ only in their opacity. Give each its own colour.")
        if all(map(_is_grey, [*colours, *self._colour_labels])):
            self._register_greys(colours)
            return np.array([grey[0] for grey in colours], np.uint8)[colour_indices]
        if _BLACK not in colours:
            raise UsageError(f"The mask {file} has no black or transparent pixel. Make its background black.")
        self._register_colours(file, colours)
        return np.array([self._colour_labels[colour] for colour in colours], np.uint8)[colour_indices]

    def _register_greys(self, greys: list[Colour]) -> None:
        """Records the labels of new grey levels, so that they stay the same if a later mask adds a colour."""
        white_is_object = set(greys) <= {_BLACK, _WHITE} and self.white != "void"
        for grey in greys:
            self._colour_labels.setdefault(grey, 1 if white_is_object and grey == _WHITE else grey[0])

    def _register_colours(self, file: File, colours: list[Colour]) -> None:
        """Assigns labels to new colours, and to those of the DAVIS palette first, so that they get their usual ones."""
        for colour in sorted(colours, key=lambda colour: colour not in _STANDARD_LABELS):
            if not (self.own_colours or colour in _STANDARD_LABELS):
                raise UsageError(f"In {file}, which object has the colour {colour}? Save it as a palette PNG of ids.")
            if colour not in self._colour_labels:
                self._colour_labels[colour] = self._free_label(file, colour)

    def _free_label(self, file: File, colour: Colour) -> int:
        """Returns the colour's DAVIS label if that is free, and otherwise the smallest free one."""
        if colour == _BLACK:
            return 0
        taken = set(self._colour_labels.values())
        if colour in _STANDARD_LABELS and _STANDARD_LABELS[colour] not in taken:
            return _STANDARD_LABELS[colour]
        if not (free := set(range(1, VOID)) - taken):
            raise UsageError(f"Up to {file}, the masks have over {VOID - 1} colours. Keep each object's in all frames.")
        return min(free)

    def _resolve_white(self, file: File, labels: np.ndarray) -> np.ndarray:
        """Replaces 255 by an object's label, if the first mask that was not empty showed that it is not void."""
        if self.white == "void":
            return labels
        if self._white_label is None and labels.any():
            self._white_label = self._choose_white_label(labels)
        white_label = self._white_label
        if white_label is None or white_label == VOID or not (labels == VOID).any():
            return labels
        if (labels == white_label).any():
            raise UsageError(f"In {file}, 255 stands for object {white_label}, which is there too. Renumber it.")
        return np.where(labels == VOID, np.uint8(white_label), labels)

    def _choose_white_label(self, labels: np.ndarray) -> int:
        if not object_ids(labels):
            return 1
        return VOID if self.white == "auto" else VOID - 1


def _has_benchmark_palette(image: Image.Image | np.ndarray) -> bool:
    """Returns whether the palette starts with the benchmarks' colours of the background and the first object."""
    if isinstance(image, np.ndarray) or image.mode != "P":
        return False
    return (image.getpalette() or [])[:6] == BENCHMARK_PALETTE[:2].ravel().tolist()


def _is_grey(colour: Colour) -> bool:
    return len(set(colour)) == 1


def _binarise(image: Image.Image | np.ndarray, threshold: int) -> np.ndarray:
    """Thresholds the alpha channel if the image is transparent anywhere, and otherwise the brightness."""
    if isinstance(image, np.ndarray):
        strength = to_8_bits(image, "RGB").max(2)
    else:
        pixels = np.asarray(image.convert("RGBA"))
        alpha = pixels[..., 3]
        strength = alpha if alpha.min() < threshold else pixels[..., :3].max(2)
    return (strength >= threshold).view(np.uint8)


def _rgba_on_black(image: Image.Image) -> np.ndarray:
    """Returns RGBA (H, W, 4) with transparent pixels set to black.

    Black paint on a transparent background is an object, so it becomes the darkest grey.
    """
    pixels = np.array(image.convert("RGBA"))
    transparent = pixels[..., 3] == 0
    black = ~transparent & (pixels[..., :3].max(2) == 0)
    background_is_transparent = transparent.sum() > black.sum() or (transparent | black).all()
    if transparent.any() and background_is_transparent:
        pixels[black, :3] = 1
    pixels[transparent] = 0
    return pixels


def whole_numbers(file: File, values: np.ndarray) -> np.ndarray:
    """Returns the ids (H, W) in a mask of more than 8 bits."""
    if values.ndim == 3:
        if (values != values[..., :1]).any():
            raise UsageError(f"The mask {file} has 16-bit colours. Save it with 8 bits, or as a grey image of ids.")
        values = values[..., 0]
    if (wrong := values[(values < 0) | (values % 1 != 0)]).size:
        raise UsageError(f"The mask {file} holds the value {wrong[0]:g}, but ids are whole numbers from 0 up.")
    return values.astype(np.int64)


def _from_deep_values(file: File, values: np.ndarray) -> np.ndarray:
    ids = whole_numbers(file, values)
    if values.dtype == np.uint16:
        if not (ids % 257).any():  # Converting 8 bits to 16 multiplies every value by 257.
            return (ids // 257).astype(np.uint8)
        ids[ids == 65535] = VOID
    if ids.max() > VOID:
        raise UsageError(
            f"The mask {file} holds the values {join_first_few(map(str, np.unique(ids[ids > VOID])))}, and object ids "
            "go up to 254. Renumber its objects or, if it is one object with soft edges, pass "
            "--config.data.masks.threshold=128."
        )
    return ids.astype(np.uint8)


def _distinct_values(values: np.ndarray) -> set[int]:
    return set(np.flatnonzero(np.bincount(values.ravel())).tolist())


def _require_hard_edges(file: File, values: np.ndarray, lossy: bool) -> np.ndarray:
    """Returns the values (H, W), or rejects antialiasing and JPEG noise, which leave values that fill no 3x3 patch."""
    in_flat_patch = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    present = _distinct_values(values)
    solid = _distinct_values(values[in_flat_patch])
    thin = present - solid
    # A few thin values may be thin objects, unless the file is lossy or the rest of it is black and white.
    cannot_be_objects = lossy or solid == {0, VOID}
    too_many = len(thin) >= 3 and len(thin) > len(solid)
    if thin and (cannot_be_objects or too_many):
        raise _soft_edges_error(file, len(present))
    return values


def _soft_edges_error(file: File, value_count: int) -> UsageError:
    return UsageError(
        f"The mask {file} has soft edges or JPEG noise: {value_count} different values. If it shows one object, pass "
        "--config.data.masks.threshold=128. Otherwise save it as a PNG with one flat colour per object."
    )


def _fit_to_frame(file: File, labels: np.ndarray, size: tuple[int, ...], pixel_aspect: Fraction) -> np.ndarray:
    if labels.shape == size:
        return labels
    height, width = labels.shape
    mismatch = f"The mask {file} has {width}x{height} pixels, but its frames have {size[1]}x{size[0]}"
    if np.abs(np.subtract(labels.shape, size)).max() > 1:
        raise UsageError(f"{mismatch}.{explain_pixel_aspect(size, pixel_aspect)} Draw it at their size.")
    _warn_once("%s. Its edge is adjusted.", mismatch)
    return np.pad(labels, ((0, 1), (0, 1)), mode="edge")[: size[0], : size[1]]
