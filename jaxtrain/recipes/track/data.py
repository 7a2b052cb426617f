"""The source of training examples: a frame, its previous frames and its targets."""

import logging
import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data import colour
from jaxtrain.data.ragged import pad_batch
from jaxtrain.recipes.track import geometry, heatmaps, radar
from jaxtrain.recipes.track.heads import STRIDE
from jaxtrain.recipes.track.heatmaps import PriorNoise
from jaxtrain.recipes.track.inputs import InputSettings, camera_matrix, frame_pillars
from jaxtrain.recipes.track.layouts.listing import require_labels
from jaxtrain.recipes.track.layouts.records import Dataset, Frame
from jaxtrain.recipes.track.model import ModelSettings, training_input_names
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.recipes.track.targets import make_targets

log = logging.getLogger(__name__)
_CROP_MARGIN = 128  # A random crop's centre stays this many pixels from the edges, if the frame is large enough.
_CROP_SCALES = np.arange(6, 14) / 10
# AlexNet's lighting noise uses the principal components of natural images' colours. Each column is one, in RGB.
_COLOUR_EIGENVECTORS = np.array([[-0.5609, 0.7183, 0.4116], [-0.5833, 0.0099, -0.8122], [-0.5875, -0.6956, 0.4134]])
_COLOUR_EIGENVALUES = np.array([0.2142, 0.0182, 0.0034])
_LIGHTING_STD = 0.1


@dataclass(frozen=True)
class AugmentSettings:
    """The config's `augment` section."""

    random_crop: bool
    shift: float
    scale: float
    rotation_std: float
    flip: float
    colour: float
    frame_gap: int
    same_crop: bool
    prior: PriorNoise


class _Crop(NamedTuple):
    """The part of a frame that an example shows, in the pixels of the frame after any flip."""

    centre: np.ndarray
    width: float
    scale: float = 1.0  # The ratio of `width` to that of the crop in evaluation.
    degrees: float = 0.0
    is_flipped: bool = False


class _CroppedFrame(NamedTuple):
    image: np.ndarray  # RGB uint8, at the network's input size.
    objects: Objects  # In the pixels of `image`.
    matrix: np.ndarray  # (2, 3): maps the frame, after any flip, to `image`.
    source_matrix: np.ndarray  # (2, 3): maps the frame as it is stored to `image`.


class TrackingSource:
    """A data set as a `Source`, with one entry for each frame.

    An example holds the network's inputs (see `dummy_inputs`), the heads' targets (see `make_targets`), and the `crop`,
    `scale` and `calib` that pictures need. With `training=False` nothing is augmented, and the previous frame is the
    one just before.
    """

    def __init__(self, config: ConfigDict, dataset: Dataset, training: bool = True):
        require_labels(config, dataset)
        self._training = training
        self._model = ModelSettings.from_config(config)
        self._input = settings_from(InputSettings, config.data)
        self._augment = settings_from(AugmentSettings, config.augment)
        self._max_objects: int = config.data.max_objects
        self._input_names = training_input_names(self._model)
        self._entries = [(video.frames, index) for video in dataset.videos for index in range(len(video.frames))]
        if training:
            self._keep_fraction(config.data.share)
            self._warn_about_crowded_frames()

    def _keep_fraction(self, fraction: float) -> None:
        """Keeps a random subset of the entries, which is the same in every run."""
        if fraction < 1:
            kept = np.random.default_rng(0).permutation(len(self))[: math.ceil(fraction * len(self))]
            self._entries = [self._entries[entry] for entry in sorted(kept)]

    def _warn_about_crowded_frames(self) -> None:
        most = max((~frames[index].objects["ignored"]).sum() for frames, index in self._entries)
        if most > self._max_objects:
            log.warning("A frame has %d objects. Only data.max_objects=%d are learned from.", most, self._max_objects)

    def __len__(self) -> int:
        return len(self._entries)

    def name(self, entry: int) -> str:
        frames, index = self._entries[entry]
        return str(frames[index])

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        frames, index = self._entries[entry]
        frame = frames[index]
        image = frame.read()
        crop = self._sample_crop(image.shape, rng)
        current = self._crop_frame(frame, image, crop, rng)
        calib = camera_matrix(frame, image.shape, self._input.focal_length)
        example: dict[str, Any] = {"image": current.image, "crop": current.matrix, "scale": crop.scale, "calib": calib}

        previous_centres: dict[int, np.ndarray] = {}
        if self._model.is_tracker:
            frame_count = self._model.history.frames or 1
            past = [self._sample_previous_frame(frames, index, image, crop, rng) for _ in range(frame_count)]
            past = self._forget_tracks(past, rng)
            past_inputs, previous_centres = self._past_inputs(past, rng)
            example |= {name: value for name, value in past_inputs.items() if name in self._input_names}

        objects = current.objects.transform(np.eye(2, 3) / STRIDE)
        example |= self._head_targets(objects, crop.scale, previous_centres)
        positives = objects.select(~objects["ignored"]).visible_in(self._input.grid_size)
        if self._model.history.frames:
            example |= self._history_targets(objects, positives, list(previous_centres))
        if self._model.radar.enabled:
            pillars = frame_pillars(frame, image.shape, current.source_matrix, self._input, self._model.radar)
            if crop.is_flipped:
                pillars[..., 1] *= -1  # A flip reverses vx.
            example["pc_dep"] = pillars
            example["pc_hm"] = self._associate_radar(pillars, positives, calib)
        return {name: _narrow_float64(value) for name, value in example.items()}

    def _sample_crop(self, image_size: tuple[int, ...], rng: np.random.Generator) -> _Crop:
        extent = np.array(image_size[1::-1])
        crop = _Crop(extent / 2, geometry.central_crop_width(image_size, self._input.size, self._input.whole_frame))
        if not self._training:
            return crop
        degrees = _clipped_normal(rng, self._augment.rotation_std)
        is_flipped = rng.random() < self._augment.flip
        crop = crop._replace(degrees=degrees, is_flipped=is_flipped)
        if not self._augment.random_crop:
            return self._jitter_crop(crop, rng)
        margins = np.array([_crop_margin(side) for side in extent])
        scale = rng.choice(_CROP_SCALES)
        centre = rng.integers(margins, extent - margins)
        return crop._replace(centre=centre, width=crop.width * scale, scale=scale)

    def _jitter_crop(self, crop: _Crop, rng: np.random.Generator) -> _Crop:
        shift_std, scale_std = self._augment.shift, self._augment.scale
        shift = np.array([_clipped_normal(rng, shift_std), _clipped_normal(rng, shift_std)])
        scale = 1 + np.clip(rng.normal(0, scale_std), -scale_std, scale_std)
        return crop._replace(
            centre=crop.centre + crop.width * shift, width=crop.width * scale, scale=crop.scale * scale
        )

    def _crop_frame(self, frame: Frame, image: np.ndarray, crop: _Crop, rng: np.random.Generator) -> _CroppedFrame:
        """Applies the crop to a frame's image and labels, and in training also jitters its colours."""
        matrix = geometry.crop_matrix(crop.centre, crop.width, self._input.size, crop.degrees)
        source_matrix = matrix
        objects = frame.objects
        if crop.is_flipped:
            width = image.shape[1]
            source_matrix = geometry.compose_with_flip(matrix, width)
            objects = objects.flip(width)
            # CenterTrack does not learn velocities from flipped examples, and CenterFusion does.
            if "velocity" in objects and not self._model.radar.enabled:
                objects["velocity"] = np.full_like(objects["velocity"], np.nan)
        image = geometry.warp_image(image, source_matrix, self._input.size)
        if self._training and self._augment.colour:
            image = _jitter_colours(image, self._augment.colour, rng)
        return _CroppedFrame(image, objects.transform(matrix), matrix, source_matrix)

    def _sample_previous_frame(
        self, frames: list[Frame], index: int, image: np.ndarray, crop: _Crop, rng: np.random.Generator
    ) -> _CroppedFrame:
        """Returns the previous frame of `frames[index]`. In training it is any nearby frame, even the same one."""
        if self._training:
            number, gap = frames[index].number, self._augment.frame_gap
            start = bisect_left(frames, number - gap, key=lambda frame: frame.number)
            stop = bisect_left(frames, number + gap + 1, key=lambda frame: frame.number)
            previous_index = int(rng.integers(start, stop))
            # Jittering the crop simulates motion, which a frame that is paired with itself would otherwise lack.
            if previous_index == index or not self._augment.same_crop:
                crop = self._jitter_crop(crop, rng)
        else:
            previous_index = max(index - 1, 0)
        previous = frames[previous_index]
        previous_image = image if previous_index == index else previous.read()
        return self._crop_frame(previous, previous_image, crop, rng)

    def _forget_tracks(self, past: list[_CroppedFrame], rng: np.random.Generator) -> list[_CroppedFrame]:
        """Removes random tracks from the earlier frames, with probability `model.history.forget`.

        Labelled objects are hardly ever new, so history attention would otherwise not learn to start a track.
        """
        history = self._model.history
        if not (self._training and history.frames and rng.random() < history.forget):
            return past
        ids = np.unique(np.concatenate([frame.objects["id"] for frame in past]))
        draws = rng.random(len(ids))
        keep_probability = rng.uniform(-1, 1)  # Half of the time it keeps no track, as in a video's first frame.
        kept_ids = ids[draws < keep_probability]
        return [frame._replace(objects=frame.objects.select(np.isin(frame.objects["id"], kept_ids))) for frame in past]

    def _past_inputs(
        self, past: list[_CroppedFrame], rng: np.random.Generator
    ) -> tuple[dict[str, np.ndarray], dict[int, np.ndarray]]:
        """Returns the inputs that describe the earlier frames, and the last one's centres on the grid by track id."""
        history = self._model.history
        noise = self._augment.prior if self._training else PriorNoise()
        padded_centres, masks = [], []
        for frame in past:
            prior, objects = heatmaps.render_noisy_prior(frame.objects, self._input.size, noise, rng)
            # CenterTrack uses the jittered centre only for a lost peak, and the history fork only for a kept one.
            is_jittered = ~objects["lost"] if history.frames else objects["lost"]
            centres = np.where(is_jittered[:, None], objects["jittered_centre"], objects.box_centres) / STRIDE
            padded_centres.append(pad_batch(centres[: history.slots], history.slots))
            masks.append(np.arange(history.slots) < len(centres))
        inputs = {
            "pre_img": past[-1].image,
            "pre_hm": prior,
            "history_images": np.stack([frame.image for frame in past]),
            "history_centres": np.stack(padded_centres),
            "history_mask": np.stack(masks),
        }
        return inputs, dict(zip(objects["id"].tolist(), centres, strict=True))

    def _head_targets(
        self, objects: Objects, crop_scale: float, previous_centres: dict[int, np.ndarray]
    ) -> dict[str, np.ndarray]:
        if "depth" in objects:  # A wider crop makes objects look smaller, and so further away.
            objects = objects.with_columns(depth=objects["depth"] * crop_scale)
        model = self._model
        return make_targets(
            objects, self._input.grid_size, model.class_count, model.head_names, self._max_objects, previous_centres
        )

    def _history_targets(self, objects: Objects, positives: Objects, previous_ids: list[int]) -> dict[str, np.ndarray]:
        """Returns one heatmap and mask for the objects that were in the previous frame, and one for the new ones."""
        ignored_regions = heatmaps.render_ignored_regions(objects, self._input.grid_size, self._model.class_count)
        is_old = np.isin(positives["id"], previous_ids)
        targets = {}
        for name, mask in (("hm_old", is_old), ("hm_new", ~is_old)):
            targets[name] = heatmaps.with_object_peaks(ignored_regions, positives.select(mask))
            targets[f"{name}_mask"] = pad_batch(mask[: self._max_objects], self._max_objects).astype(np.float32)
        return targets

    def _associate_radar(self, pillars: np.ndarray, positives: Objects, calib: np.ndarray) -> np.ndarray:
        margins = radar.frustum_margins(positives["box"], positives["size"], positives["alpha"], calib)
        return radar.associate(pillars, positives["box"], positives["depth"], margins, self._model.radar.depth_unit)


def _crop_margin(side: int) -> int:
    """Returns `_CROP_MARGIN`, halved until two margins fit into the side."""
    margin = _CROP_MARGIN
    while 2 * margin >= side:
        margin //= 2
    return margin


def _clipped_normal(rng: np.random.Generator, std: float) -> float:
    return float(np.clip(rng.normal(0, std), -2 * std, 2 * std))


def _jitter_colours(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Jitters brightness, contrast and saturation, and adds PCA lighting noise."""
    image = colour.jitter(image, rng, strength, strength, strength, hue=0)
    offset = 255 * (_COLOUR_EIGENVECTORS * _COLOUR_EIGENVALUES) @ rng.normal(0, _LIGHTING_STD, 3)
    return cv2.transform(image, np.column_stack([np.eye(3), offset]))


def _narrow_float64(value: Any) -> Any:
    return np.float32(value) if np.result_type(value) == np.float64 else value
