"""Online inference: detecting and tracking the objects of a video, frame by frame."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.ahead import prefetch
from jaxtrain.data.ragged import pad_batch
from jaxtrain.recipes.track import decode
from jaxtrain.recipes.track.geometry import central_crop, warp_image
from jaxtrain.recipes.track.heads import STRIDE
from jaxtrain.recipes.track.heatmaps import render_prior
from jaxtrain.recipes.track.inputs import InputSettings, camera_matrix, frame_pillars
from jaxtrain.recipes.track.layouts.records import Frame
from jaxtrain.recipes.track.model import CenterTrack, ModelSettings, training_input_names
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.recipes.track.tracker import Tracker
from jaxtrain.trees import Variables


@dataclass(frozen=True)
class InferenceSettings:
    """The keys of the config's `test` section that inference depends on."""

    top_k: int
    flip: bool
    threshold: float
    new_threshold: float
    prior_threshold: float
    detection_threshold: float
    matching: str
    max_age: int


class _PreparedFrame(NamedTuple):
    frame: Frame
    image: np.ndarray  # At its original size.
    crop: np.ndarray  # (2, 3): maps `image` to the network's input.
    inputs: dict[str, Any]  # The network's inputs that do not depend on earlier frames.


class Predictor:
    """Runs the network, the decoder and the tracker. It holds the compiled programs, and no state of any video."""

    def __init__(self, config: ConfigDict):
        self._model = ModelSettings.from_config(config)
        self._input = settings_from(InputSettings, config.data)
        self._settings = settings_from(InferenceSettings, config.test)
        self._input_names = training_input_names(self._model) | {"history_features"}
        if self._model.radar.enabled:  # `pc_hm` is made from labels, so the network must associate the pillars itself.
            self._input_names.remove("pc_hm")
            self._input_names.update(("pc_dep", "calib"))
        network = CenterTrack(self._model)
        self._predict_peaks = jax.jit(partial(_predict_peaks, network, self._settings))
        self._object_features = jax.jit(partial(_object_features, network))

    def __call__(
        self, variables: Variables, frames: Iterable[tuple[Frame, np.ndarray]], tracking: bool = True
    ) -> Iterator[tuple[Frame, np.ndarray, Objects]]:
        """Yields each frame of one video with its RGB image and its tracks or, without `tracking`, its detections."""
        settings = self._settings
        variables = jax.device_put(variables)
        min_score = settings.threshold if tracking else settings.detection_threshold
        tracker = Tracker(settings.new_threshold, settings.matching, settings.max_age)
        history = _FeatureHistory(self._model)
        tracks = Objects.from_labels(score=())
        previous_image = None
        for frame, image, crop, inputs in prefetch(self._prepare(frame, image) for frame, image in frames):
            inputs["pre_img"] = inputs["image"] if previous_image is None else previous_image
            inputs["pre_hm"] = self._prior_heatmap(tracks, crop)
            inputs |= history.inputs()
            objects, _ = self.detect(variables, inputs)
            objects = objects.select(objects["score"] > min_score)
            objects = decode.to_frame_coordinates(
                objects, crop / STRIDE, inputs["calib"], align_velocity=self._model.radar.enabled
            )
            if not tracking:
                yield frame, image, objects
                continue
            tracks = tracker.step(objects, frame.public_centres)
            previous_image = inputs["image"]
            if self._model.history.frames:
                history.add(*self._track_features(variables, inputs["image"], tracks.transform(crop)))
            yield frame, image, tracks

    def detect(self, variables: Variables, inputs: Mapping[str, Any]) -> tuple[Objects, dict[str, Array]]:
        """Returns one example's objects on the output grid, and its heatmaps. Unused inputs are ignored."""
        network_inputs = {name: value for name, value in inputs.items() if name in self._input_names}
        peaks, heatmaps = self._predict_peaks(variables, network_inputs)
        objects = decode.peaks_to_objects(jax.device_get(peaks))
        return objects.select(np.isfinite(objects["box"]).all(1)), heatmaps

    def _prepare(self, frame: Frame, image: np.ndarray) -> _PreparedFrame:
        crop = central_crop(image.shape, self._input.size, self._input.whole_frame)
        inputs = {
            "image": warp_image(image, crop, self._input.size),
            "calib": camera_matrix(frame, image.shape, self._input.focal_length),
        }
        if self._model.radar.enabled:
            inputs["pc_dep"] = frame_pillars(frame, image.shape, crop, self._input, self._model.radar)
        return _PreparedFrame(frame, image, crop, inputs)

    def _prior_heatmap(self, tracks: Objects, crop: np.ndarray) -> np.ndarray:
        confident = tracks.select(tracks["score"] >= self._settings.prior_threshold)
        visible = confident.transform(crop).visible_in(self._input.size)
        return render_prior(visible, visible.box_centres, self._input.size)

    def _track_features(self, variables: Variables, image: np.ndarray, tracks: Objects) -> tuple[np.ndarray, int]:
        """Returns the features (slots, C) of tracks in the input's pixels, and how many rows are not padding."""
        slots = self._model.history.slots
        centres = tracks.visible_in(self._input.size).box_centres[:slots] / STRIDE
        features = self._object_features(variables, image[None], pad_batch(centres, slots)[None])
        return np.asarray(features, np.float32)[0], len(centres)


def _predict_peaks(
    network: CenterTrack, settings: InferenceSettings, variables: Variables, inputs: dict[str, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns one example's peaks and heatmaps. Neither the inputs nor the outputs have a batch axis."""
    batch = {name: value[None] for name, value in inputs.items()}
    if settings.flip:
        batch = {name: jnp.concatenate([value, _flip_input(name, value)]) for name, value in batch.items()}
    stages: Any = network.apply(variables, batch)
    outputs = decode.activate(stages[-1])
    if settings.flip:
        outputs = decode.average_with_flipped(outputs)
    peaks = decode.top_peaks(outputs, settings.top_k)
    return jax.tree.map(lambda x: x[0], (peaks, outputs.heatmaps))


def _flip_input(name: str, value: Array) -> Array:
    """Returns a batched input as it would be for the horizontally flipped frame."""
    if name in ("image", "pre_img", "pre_hm"):
        return value[:, :, ::-1]
    if name == "pc_dep":
        return value[:, :, ::-1] * np.array([1, -1, 1])  # A flip reverses vx.
    return value


def _object_features(network: CenterTrack, variables: Variables, images: Array, centres: Array) -> Any:
    return network.apply(variables, images, centres, method="object_features")


class _FeatureHistory:
    """The features of the objects that were tracked in the last few frames, for history attention."""

    def __init__(self, model: ModelSettings):
        frame_count = model.history.frames
        self._slots = model.history.slots
        no_features = np.zeros((self._slots, model.feature_width), np.float32)
        self._features = deque([no_features] * frame_count, maxlen=frame_count)
        self._object_counts = deque([0] * frame_count, maxlen=frame_count)

    def add(self, features: np.ndarray, object_count: int) -> None:
        self._features.append(features)
        self._object_counts.append(object_count)

    def inputs(self) -> dict[str, np.ndarray]:
        """Returns `history_features` (T, K, C) and `history_mask` (T, K), or nothing for a model without history."""
        if not self._features:
            return {}
        mask = np.arange(self._slots) < np.array(self._object_counts)[:, None]
        return {"history_features": np.array(self._features), "history_mask": mask}
