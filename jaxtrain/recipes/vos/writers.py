"""The files that `predict` writes for a clip, one frame at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from jaxtrain.data.clip import Clip
from jaxtrain.data.masks import object_ids, write_mask
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.errors import import_extra
from jaxtrain.reports.drawing import overlay_masks

WriteFrame = Callable[[int, np.ndarray, np.ndarray], None]  # Takes the time, the RGB frame and the labels (H, W).
_OVERLAY, _COCO = "overlay.mp4", "annotations.json"


@contextmanager
def _masks(folder: Path, clip: Clip) -> Iterator[WriteFrame]:
    yield lambda time, frame, labels: write_mask(folder / f"{clip.name(time)}.png", labels)


@contextmanager
def _overlay(folder: Path, clip: Clip) -> Iterator[WriteFrame]:
    with VideoWriter(folder / _OVERLAY, clip.playback) as video:
        yield lambda time, frame, labels: video.write(overlay_masks(frame, labels))


@contextmanager
def _cutouts(folder: Path, clip: Clip) -> Iterator[WriteFrame]:
    """An object has a picture in every frame from its first on, so that an editor reads them as one sequence."""
    seen: set[int] = set()

    def write(time: int, frame: np.ndarray, labels: np.ndarray) -> None:
        seen.update(object_ids(labels))
        opaque = np.dstack([frame, np.full_like(labels, 255)])
        for label in seen:
            (path := folder / "cutouts" / str(label) / f"{clip.name(time)}.png").parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(opaque * (labels == label)[..., None]).save(path, compress_level=1)

    yield write


@contextmanager
def _coco(folder: Path, clip: Clip) -> Iterator[WriteFrame]:
    """The annotations go to the disk as they come. An image's id is its time plus 1."""
    coco_mask = import_extra("pycocotools.mask", "detect", "Writing COCO's masks")
    frames = annotations = 0

    def write(time: int, frame: np.ndarray, labels: np.ndarray) -> None:
        nonlocal frames, annotations
        frames = time + 1
        for label in object_ids(labels):
            encoded = coco_mask.encode(np.asfortranarray(labels == label))
            annotations += 1
            entry = {
                "id": annotations,
                "image_id": time + 1,
                "category_id": 1,
                "track_id": label,
                "segmentation": {"size": encoded["size"], "counts": encoded["counts"].decode()},
                "bbox": coco_mask.toBbox(encoded).tolist(),
                "area": int(coco_mask.area(encoded)),
                "iscrowd": 0,
            }
            file.write((",\n" if annotations > 1 else "") + json.dumps(entry))

    with (folder / _COCO).open("w", encoding="utf-8") as file:
        file.write('{"info": {"description": "Model-labelled with jaxtrain"},\n')
        file.write('"categories": [{"id": 1, "name": "object"}],\n"annotations": [\n')
        yield write
        size = {"height": clip.size[0], "width": clip.size[1]}
        images = [{"id": time + 1, "file_name": clip.file_name(time), **size} for time in range(frames)]
        file.write(f'],\n"images": {json.dumps(images)}}}\n')


FORMATS: dict[str, Callable[[Path, Clip], AbstractContextManager[WriteFrame]]] = {
    "masks": _masks,
    "overlay": _overlay,
    "coco": _coco,
    "cutouts": _cutouts,
}


def expected_files(formats: Sequence[str], clip: Clip) -> list[str]:
    """Returns those of the formats' files whose names are known before tracking."""
    masks = [f"{clip.name(time)}.png" for time in range(clip.length)]
    names = {"masks": masks, "overlay": [_OVERLAY], "coco": [_COCO]}
    return [name for kind in formats for name in names.get(kind, ())]


@contextmanager
def open_writers(formats: Sequence[str], folder: Path, clip: Clip) -> Iterator[list[WriteFrame]]:
    with ExitStack() as stack:
        yield [stack.enter_context(FORMATS[kind](folder, clip)) for kind in dict.fromkeys(formats)]
