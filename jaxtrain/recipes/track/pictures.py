"""The pictures that training, evaluation and prediction write."""

from collections.abc import Mapping
from typing import Any

import cv2
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.track import decode
from jaxtrain.recipes.track.drawing import draw_birds_eye_view, draw_objects, overlay_heatmap
from jaxtrain.recipes.track.geometry import central_crop, warp_image
from jaxtrain.recipes.track.heads import HEATMAP_HEADS, STRIDE
from jaxtrain.recipes.track.inference import Predictor
from jaxtrain.recipes.track.inputs import camera_matrix
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Results
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.reports.drawing import tile_grid
from jaxtrain.trees import Variables

_MIN_CELL_WIDTH = 480
_SHEET_ROWS = 4
_SHEET_COLUMNS = 3


def draw_frame(
    config: ConfigDict, frame: Frame, image: np.ndarray, objects: Objects, size: tuple[int, int] | None = None
) -> np.ndarray:
    """Returns a frame with all its tracks or its confident detections, at its own height and width or at `size`."""
    calib = camera_matrix(frame, image.shape, config.data.focal_length)
    crop = np.eye(2, 3)
    if size is not None:
        crop = central_crop(image.shape, size, whole_frame=True)
        image = warp_image(image, crop, size)
    if "id" not in objects:
        objects = _confident(config, objects)
    radar_points = _radar_points(config, frame)
    return draw_objects(image, objects.transform(crop), config.data.classes, _cropped_camera(crop, calib), radar_points)


def draw_contact_sheets(config: ConfigDict, dataset: Dataset, results: Results) -> Pictures:
    """Returns a grid of a few frames with their results and, for 3D, a grid of their bird's-eye views."""
    samples = _sample_frames(dataset, results)
    cells = [draw_frame(config, frame, frame.read(), objects, _cell_size(config)) for frame, objects in samples]
    pictures = {"objects": tile_grid(cells, _SHEET_COLUMNS)}
    if "location" in results[0][0]:
        views = [
            draw_birds_eye_view(frame.objects, _confident(config, objects), _radar_points(config, frame))
            for frame, objects in samples
        ]
        pictures["from_above"] = tile_grid(views, _SHEET_COLUMNS)
    return pictures


def _sample_frames(dataset: Dataset, results: Results) -> list[tuple[Frame, Objects]]:
    """Returns a row of evenly spaced frames from each of the first videos, or else the first still images."""
    if dataset.has_videos:
        video_count, frames_per_video = _SHEET_ROWS, _SHEET_COLUMNS
    else:
        video_count, frames_per_video = _SHEET_ROWS * _SHEET_COLUMNS, 1
    samples = []
    for video, predictions in zip(dataset.videos[:video_count], results[:video_count], strict=True):
        indices = np.linspace(0, len(predictions) - 1, frames_per_video).astype(int)
        samples += [(video.frames[index], predictions[index]) for index in indices]
    return samples


def draw_example(
    config: ConfigDict, batch: Batch, predictor: Predictor | None = None, variables: Variables | None = None
) -> Pictures:
    """Draws the batch's first example: its targets on the left and, given weights, the predictions on the right."""
    example = {name: values[0] for name, values in batch.items()}
    height, width = _cell_size(config)
    image = cv2.resize(example["image"], (width, height))

    targets = _to_frame_coordinates(example, decode.targets_to_objects(example))
    columns = [_draw_column(config, example, image, targets, heatmaps=example)]
    predictions = None
    if predictor and variables:
        detections, heatmaps = predictor.detect(variables, example)
        predictions = _to_frame_coordinates(example, _confident(config, detections))
        columns.append(_draw_column(config, example, image, predictions, jax.device_get(heatmaps)))
    cells = [cell for row in zip(*columns, strict=False) for cell in row]
    pictures = {"example": tile_grid(cells, len(columns))}

    if "pre_hm" in example or "pre_img" in example:
        previous = cv2.resize(example.get("pre_img", example["image"]), (width, height))
        if "pre_hm" in example:
            previous = overlay_heatmap(previous, example["pre_hm"], config.test.blend)
        pictures["previous"] = previous
    if "location" in targets:
        pictures["from_above"] = draw_birds_eye_view(targets, predictions)
    if "pc_dep" in example:
        pictures["radar"] = _draw_radar(config, example, image)
    return pictures


def _to_frame_coordinates(example: Mapping[str, Any], objects: Objects) -> Objects:
    """Undoes the example's crop, and the scaling of depths that goes with it."""
    if "depth" in objects:
        objects = objects.with_columns(depth=objects["depth"] / example["scale"])
    return decode.to_frame_coordinates(objects, example["crop"].astype(float) / STRIDE, example["calib"])


def _draw_column(
    config: ConfigDict, example: Mapping[str, Any], image: np.ndarray, objects: Objects, heatmaps: Mapping[str, Any]
) -> list[np.ndarray]:
    """Returns the enlarged input `image` once with the objects, and once under each heatmap."""
    zoom = image.shape[1] / config.data.size[1]
    crop = zoom * example["crop"].astype(float)
    cells = [draw_objects(image, objects.transform(crop), config.data.classes, _cropped_camera(crop, example["calib"]))]
    cells += [overlay_heatmap(image, heatmaps[name], config.test.blend) for name in HEATMAP_HEADS if name in heatmaps]
    return cells


def _draw_radar(config: ConfigDict, example: Mapping[str, Any], image: np.ndarray) -> np.ndarray:
    """Returns the pillars before and after their association with objects. Nearer ones are brighter."""
    radar = config.model.radar
    cells = []
    for radar_map in (example["pc_dep"], radar.depth_unit * example["pc_hm"]):
        relative_depths = radar_map[..., :1] / radar.max_distance
        brightness = (relative_depths > 0) * (1 - 0.7 * relative_depths)
        cells.append(overlay_heatmap(image, brightness, config.test.blend))
    return tile_grid(cells, 2)


def _cell_size(config: ConfigDict) -> tuple[int, int]:
    """Returns the input's height and width, enlarged if it is too small to read captions on."""
    height, width = config.data.size
    cell_width = max(width, _MIN_CELL_WIDTH)
    return height * cell_width // width, cell_width


def _confident(config: ConfigDict, objects: Objects) -> Objects:
    return objects.select(objects["score"] >= config.test.shown_from)


def _radar_points(config: ConfigDict, frame: Frame) -> np.ndarray | None:
    return frame.radar if config.model.radar.enabled else None


def _cropped_camera(crop: np.ndarray, calib: np.ndarray) -> np.ndarray:
    """Returns the camera matrix (3, 4) that projects into the image after a crop (2, 3)."""
    return np.vstack([crop, [0, 0, 1]]) @ calib
