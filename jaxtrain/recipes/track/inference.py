"""Following the objects through a video, frame by frame."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.ahead import ahead
from jaxtrain.data.ragged import filled
from jaxtrain.recipes.track import decode, radar, targets
from jaxtrain.recipes.track.geometry import assumed_camera, central_crop, warped
from jaxtrain.recipes.track.heads import STRIDE
from jaxtrain.recipes.track.layouts.records import Frame
from jaxtrain.recipes.track.model import CenterTrack, blank_inputs
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.recipes.track.tracker import Tracker
from jaxtrain.trees import Variables


def camera_of(frame: Frame, image: np.ndarray, data: ConfigDict) -> np.ndarray:
    return assumed_camera(image.shape, data.focal_length) if frame.calib is None else frame.calib


def radar_pillars(config: ConfigDict, frame: Frame, image: np.ndarray, to_grid: np.ndarray) -> np.ndarray:
    settings, calib = config.model.radar, camera_of(frame, image, config.data)
    points = radar.in_view(
        np.zeros((0, 5)) if frame.radar is None else frame.radar, calib, image.shape, settings.max_distance
    )
    return radar.pillars(points, calib, to_grid, [side // STRIDE for side in config.data.size], settings.pillar)


def _with_mirror_image(name: str, x: Array) -> Array:
    mirrored = x[:, :, ::-1] if name in ("image", "pre_img", "pre_hm", "pc_dep") else x
    return jnp.concatenate([x, mirrored * np.array([1, -1, 1]) if name == "pc_dep" else mirrored])


class Follower:
    def __init__(self, config: ConfigDict):
        self._config, self._model = config, CenterTrack(config)
        self._takes = blank_inputs(config, STRIDE, STRIDE).keys()
        self._forward = jax.jit(self._peaks)
        self._object_features = jax.jit(lambda *x: self._model.apply(*x, method="object_features"))

    def _peaks(self, variables: Variables, inputs: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        test = self._config.test
        inputs = {name: _with_mirror_image(name, x[None]) if test.flip else x[None] for name, x in inputs.items()}
        stages: Any = self._model.apply(variables, inputs)
        outputs = decode.flip_averaged(decode.activated(stages[-1])) if test.flip else decode.activated(stages[-1])
        return jax.tree.map(lambda x: x[0], (decode.peaks(outputs, test.top_k), outputs.maps))

    def look(self, variables: Variables, inputs: Mapping[str, Any]) -> tuple[Objects, dict[str, Array]]:
        """The objects on the grid, and the heat maps, from one example's inputs. Other entries are passed over."""
        names = {*self._takes - {"pc_hm"}, "history_features", *(("pc_dep", "calib") if "pc_hm" in self._takes else ())}
        found, maps = self._forward(variables, {name: inputs[name] for name in names if name in inputs})
        objects = decode.described(jax.device_get(found))
        return objects.only(np.isfinite(objects["box"]).all(1)), maps

    def __call__(
        self, variables: Variables, frames: Iterable[tuple[Frame, np.ndarray]], tracking: bool = True
    ) -> Iterator[tuple[Frame, np.ndarray, Objects]]:
        """Each frame and its RGB image, with what is tracked in it or, without `tracking`, all that is detected."""
        config, test, size = self._config, self._config.test, self._config.data.size
        tracker, variables = Tracker(test.new_threshold, test.matching, test.max_age), jax.device_put(variables)
        tracked, previous, history = Objects.labelled(score=()), None, _History(config)
        for frame, image, crop, inputs in ahead(self._prepared(*pair) for pair in frames):
            sure = targets.visible(tracked.only(tracked["score"] >= test.prior_threshold).mapped(crop), size)
            inputs |= {"pre_img": inputs["image"] if previous is None else previous} | history.inputs()
            inputs |= {"pre_hm": targets.prior_map(sure, sure.middles, size)}
            found = self.look(variables, inputs)[0]
            found = found.only(found["score"] > (test.threshold if tracking else test.detection_threshold))
            found = decode.in_frame(found, crop / STRIDE, camera_of(frame, image, config.data), "pc_dep" in inputs)
            if tracking:
                found = tracked = tracker.step(found, frame.public)
                previous = inputs["image"]
            if tracking and config.model.history.frames:
                centres = targets.visible(tracked.mapped(crop), size).middles[: config.model.history.slots] / STRIDE
                padded = filled(centres, config.model.history.slots)
                history.add(self._object_features(variables, inputs["image"][None], padded[None]), len(centres))
            yield frame, image, found

    def _prepared(self, frame: Frame, image: np.ndarray) -> tuple[Frame, np.ndarray, np.ndarray, dict[str, Any]]:
        data = self._config.data
        crop = central_crop(image.shape, data.size, data.whole_frame)
        inputs = {"image": warped(image, crop, data.size), "calib": camera_of(frame, image, data)}
        if self._config.model.radar.enabled:
            inputs["pc_dep"] = radar_pillars(self._config, frame, image, crop / STRIDE)
        return frame, image, crop, inputs


class _History:
    """The features of the objects that were tracked in the last few frames."""

    def __init__(self, config: ConfigDict):
        frames, self._slots = config.model.history.frames, config.model.history.slots
        self._frames = deque([(np.zeros((self._slots, config.model.widths[2]), np.float32), 0)] * frames, frames)

    def add(self, features: Any, count: int) -> None:
        self._frames.append((np.asarray(features, np.float32)[0], count))

    def inputs(self) -> dict[str, np.ndarray]:
        if not self._frames:
            return {}
        features, counts = map(np.array, zip(*self._frames, strict=True))
        return {"history_features": features, "history_mask": np.arange(self._slots) < counts[:, None]}
