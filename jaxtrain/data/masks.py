"""Label maps as files. Labels are uint8 (H, W): 0 is background, 1..254 are objects and 255 is void."""

import logging
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from jaxtrain.data.images import File, read_image
from jaxtrain.errors import UsageError

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)  # A mask is read many times.

VOID = 255  # The label of pixels that no loss looks at.
WHITE_RULES = ("auto", "object", "void")
_NAMED = 22
Colour = tuple[int, ...]
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)


def _palettes() -> tuple[np.ndarray, np.ndarray]:
    bits = (np.arange(_NAMED)[:, None] >> np.arange(6)) & 1
    pascal, rest = np.minimum(128 * bits[:, :3] + 64 * bits[:, 3:], 191), np.arange(_NAMED, 256)
    hues = np.stack([rest * 97 % 256, 255 - rest % 3 * 50, np.full_like(rest, 255)], axis=1).astype(np.uint8)
    bright = cv2.cvtColor(hues[None], cv2.COLOR_HSV2RGB_FULL)[0]
    return np.vstack([pascal, np.stack([rest] * 3, 1)]).astype(np.uint8), np.vstack([pascal, bright]).astype(np.uint8)


# Both (256, 3), starting with PASCAL VOC's colours. The benchmarks' then turns grey, which is nearly black at first.
BENCHMARK_PALETTE, VISIBLE_PALETTE = _palettes()
_KNOWN_COLOURS = {(224, 224, 192): VOID} | {
    tuple(colour): label
    for palette in (BENCHMARK_PALETTE[:_NAMED], np.where(VISIBLE_PALETTE == 191, 192, VISIBLE_PALETTE)[:_NAMED])
    for label, colour in enumerate(palette.tolist())
}


def object_ids(labels: np.ndarray) -> list[int]:
    """The labels that occur, other than background and void, in ascending order."""
    return (np.flatnonzero(np.bincount(labels[labels > 0], minlength=256)[1:VOID]) + 1).tolist()


def write_mask(path: Path, labels: np.ndarray, palette: np.ndarray = VISIBLE_PALETTE) -> None:
    """An 8-bit palette PNG whose indices are the labels."""
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(palette.tobytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@dataclass(eq=False)
class MaskReader:
    """Reads the masks of one video, which share a numbering of their colours and the meaning of 255.

    Both are settled by the masks read first, so read them in order once if they may be coloured or 0/255.
    """

    white: str = "auto"  # 255 is an `object`, or `void`; `auto` makes it an object if a mask has no other.
    threshold: int = 0  # If set, every mask is one object: the pixels at least this bright, or this opaque.
    own_colours: bool = True  # Whether colours other than DAVIS's may be numbered as they come.
    _colours: dict[Colour, int] = field(default_factory=dict)
    _white_label: int | None = None

    def __call__(self, file: File, size: tuple[int, ...] | None = None) -> np.ndarray:
        """The labels, at the frames' `size` if that is at most a pixel off."""
        image = read_image(file)
        if image.mode == "P" and (image.getpalette() or [])[:6] == BENCHMARK_PALETTE[:2].ravel().tolist():
            labels = self._resolve_white(file, np.asarray(image))
        else:
            labels = (
                self._thresholded(image) if self.threshold else self._resolve_white(file, self._labels(file, image))
            )
        return labels if size is None else _fitted(file, labels, size)

    def _thresholded(self, image: Image.Image) -> np.ndarray:
        if image.mode == "I;16":
            return (np.asarray(image) >> 8 >= self.threshold).view(np.uint8)
        pixels = np.asarray(image.convert("RGBA"))
        strength = pixels[..., 3] if pixels[..., 3].min() < self.threshold else pixels[..., :3].max(2)
        return (strength >= self.threshold).view(np.uint8)

    def _labels(self, file: File, image: Image.Image) -> np.ndarray:
        lossy = image.format == "JPEG"
        if image.mode in ("L", "I;16"):
            return _require_flat(file, np.asarray(image) if image.mode == "L" else _from_16_bits(file, image), lossy)
        pixels = _on_black(image)
        if image.mode == "P" and self._indices_are_labels(np.asarray(image), pixels):
            return _require_flat(file, np.asarray(image), lossy)

        distinct, codes = np.unique(pixels.view(np.uint32)[..., 0], return_inverse=True)
        if len(distinct) > 256:
            raise _soft_edges(file, len(distinct))
        codes = _require_flat(file, codes.astype(np.uint8), lossy)
        colours = [tuple(colour[:3]) for colour in distinct[:, None].view(np.uint8).tolist()]
        if all(map(_is_grey, [*colours, *self._colours])):
            alone = set(colours) <= {_BLACK, _WHITE} and self.white != "void"
            self._colours = {grey: 1 if alone and grey == _WHITE else grey[0] for grey in colours} | self._colours
            return np.array([grey[0] for grey in colours], np.uint8)[codes]
        if _BLACK not in colours:
            raise UsageError(f"The mask {file} has no black or transparent pixel. Make its background black.")
        return self._labels_of_colours(file, colours)[codes]

    def _indices_are_labels(self, indices: np.ndarray, pixels: np.ndarray) -> bool:
        """An image editor orders each palette as it likes; then only the colours say which object is which."""
        used, first = np.unique(indices, return_index=True)
        labels = dict(zip(map(tuple, pixels.reshape(-1, 4)[first, :3].tolist()), used.tolist(), strict=True))
        background = labels.get(_BLACK, labels.get(_WHITE, 0))
        if background or any(self._colours.get(colour, label) != label for colour, label in labels.items()):
            return False
        self._colours |= labels
        return True

    def _labels_of_colours(self, file: File, colours: list[Colour]) -> np.ndarray:
        """DAVIS's colours have DAVIS's labels. Others take the smallest free label."""
        for colour in sorted(colours, key=lambda colour: colour not in _KNOWN_COLOURS):
            if not (self.own_colours or colour in _KNOWN_COLOURS):
                raise UsageError(f"In {file}, which object has the colour {colour}? Save it as a palette PNG of ids.")
            if colour not in self._colours:
                taken, wanted = set(self._colours.values()), _KNOWN_COLOURS.get(colour)
                free = (label for label in (wanted, *range(1, VOID)) if label is not None and label not in taken)
                self._colours[colour] = 0 if colour == _BLACK else next(free, VOID)
        return np.array([self._colours[colour] for colour in colours], np.uint8)

    def _resolve_white(self, file: File, labels: np.ndarray) -> np.ndarray:
        if self.white == "void":
            return labels
        if self._white_label is None and labels.any():
            self._white_label = 1 if not object_ids(labels) else VOID if self.white == "auto" else VOID - 1
        if self._white_label in (None, VOID) or not (labels == VOID).any():
            return labels
        if (labels == self._white_label).any():
            raise UsageError(f"In {file}, 255 stands for object {self._white_label}, which is there too. Renumber it.")
        return np.where(labels == VOID, np.uint8(self._white_label or 0), labels)


def _is_grey(colour: Colour) -> bool:
    return len(set(colour)) == 1


def _on_black(image: Image.Image) -> np.ndarray:
    """RGBA (H, W, 4), black where it is transparent. Black paint on a transparent ground becomes the darkest grey."""
    pixels = np.array(image.convert("RGBA"))
    clear = pixels[..., 3] == 0
    paint = ~clear & (pixels[..., :3].max(2) == 0)
    if clear.any() and (clear.sum() > paint.sum() or (clear | paint).all()):
        pixels[paint, :3] = 1
    pixels[clear] = 0
    return pixels


def _from_16_bits(file: File, image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if not (values % 257).any():  # An 8-bit mask, stretched to the full range.
        return (values // 257).astype(np.uint8)
    if (largest := values[values < 65535].max()) > VOID:
        raise UsageError(
            f"The mask {file} holds the value {largest}, and object ids go up to 254. "
            "Renumber its objects or, if it is one object with soft edges, pass --config.data.masks.threshold=128."
        )
    return np.minimum(values, VOID).astype(np.uint8)


def _require_flat(file: File, codes: np.ndarray, lossy: bool) -> np.ndarray:
    """Refuses antialiasing and JPEG noise, which show as values that fill no 3x3 patch anywhere."""
    flat = cv2.morphologyEx(codes, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    present, solid = (set(np.flatnonzero(np.bincount(x.ravel())).tolist()) for x in (codes, codes[flat]))
    thin = present - solid
    if (thin and (lossy or solid == {0, VOID})) or (len(thin) >= 3 and len(thin) > len(solid)):
        raise _soft_edges(file, len(present))
    return codes


def _soft_edges(file: File, values: int) -> UsageError:
    return UsageError(
        f"The mask {file} has soft edges or JPEG noise: {values} different values. If it shows one object, pass "
        "--config.data.masks.threshold=128. Otherwise save it as a PNG with one flat colour per object."
    )


def _fitted(file: File, labels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if labels.shape == size:
        return labels
    found = f"The mask {file} has {labels.shape[1]}x{labels.shape[0]} pixels, but its frames have {size[1]}x{size[0]}"
    if np.abs(np.subtract(labels.shape, size)).max() > 1:
        raise UsageError(f"{found}. Draw it at their size.")
    _warn_once("%s. Its edge is adjusted.", found)
    return np.pad(labels, ((0, 1), (0, 1)), mode="edge")[: size[0], : size[1]]
