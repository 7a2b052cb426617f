"""Training examples."""

import logging
import math
from bisect import bisect_left
from typing import Any, NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data import colour
from jaxtrain.data.ragged import filled
from jaxtrain.recipes.track import geometry, radar, targets
from jaxtrain.recipes.track.heads import STRIDE, loss_weights
from jaxtrain.recipes.track.inference import camera_of, radar_pillars
from jaxtrain.recipes.track.layouts.listing import require_labels
from jaxtrain.recipes.track.layouts.records import Dataset, Frame
from jaxtrain.recipes.track.model import blank_inputs
from jaxtrain.recipes.track.objects import Objects

log = logging.getLogger(__name__)
_BORDER, _SCALES = 128, np.arange(6, 14) / 10
# The principal components of natural images' colours, as columns of RGB, times their eigenvalues.
_LIGHTING = np.array([[-0.5609, 0.7183, 0.4116], [-0.5833, 0.0099, -0.8122], [-0.5875, -0.6956, 0.4134]])
_LIGHTING *= [0.2142, 0.0182, 0.0034]


class _View(NamedTuple):
    """Which part of a frame an example shows. The centre is in the mirrored frame, if it is mirrored."""

    centre: np.ndarray
    span: float
    scale: float = 1.0  # How much larger the span is than in evaluation.
    degrees: float = 0.0
    mirrored: bool = False


class _Seen(NamedTuple):
    image: np.ndarray
    objects: Objects  # In its pixels.
    crop: np.ndarray  # To it from the frame, once that is mirrored.


class Examples:
    """The model's inputs, the heads' targets and, for pictures, the `crop`, its `scale` and `calib`.

    Outside of training nothing is random, and the previous frame is the one before.
    """

    def __init__(self, config: ConfigDict, dataset: Dataset, training: bool = True):
        require_labels(config, dataset)
        self._config, self._training, self._heads = config, training, loss_weights(config)
        self._takes = blank_inputs(config, STRIDE, STRIDE).keys()
        self._entries = [(video.frames, place) for video in dataset.videos for place in range(len(video.frames))]
        if training and config.data.share < 1:
            kept = np.random.default_rng(0).permutation(len(self))[: math.ceil(config.data.share * len(self))]
            self._entries = [self._entries[entry] for entry in sorted(kept)]
        most = max((~frames[place].objects["ignored"]).sum() for frames, place in self._entries)
        if training and most > config.data.max_objects:
            log.warning(
                "A frame has %d objects. Only data.max_objects=%d are learned from.", most, config.data.max_objects
            )

    def __len__(self) -> int:
        return len(self._entries)

    def name(self, entry: int) -> str:
        frames, place = self._entries[entry]
        return str(frames[place])

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        (frames, place), data = self._entries[entry], self._config.data
        frame, source = frames[place], frames[place].read()
        view = self._view(source.shape, rng)
        seen, calib = self._seen(frame, source, view, rng), camera_of(frame, source, data)
        example: dict[str, Any] = {"image": seen.image, "crop": seen.crop, "scale": view.scale, "calib": calib}
        earlier: dict[int, np.ndarray] = {}
        if "tracking" in self._config.model.heads:
            draws = range(self._config.model.history.frames or 1)
            past = [self._previous(frames, place, source, view, rng) for _ in draws]
            inputs, earlier = self._past(self._partly_forgotten(past, rng), rng)
            example |= {name: x for name, x in inputs.items() if name in self._takes}

        grid, objects = [side // STRIDE for side in data.size], seen.objects.mapped(np.eye(2, 3) / STRIDE)
        real = targets.visible(objects.only(~objects["ignored"]), grid)
        scaled = objects.having(depth=objects["depth"] * view.scale) if "depth" in objects else objects
        example |= targets.targets(scaled, grid, len(data.classes), self._heads, data.max_objects, earlier)
        if self._config.model.history.frames:
            ignored, old = targets.ignored_regions(objects, grid, len(data.classes)), np.isin(real["id"], list(earlier))
            for name, own in (("hm_old", old), ("hm_new", ~old)):
                example[name] = targets.with_peaks(ignored, real.only(own))
                example[f"{name}_mask"] = filled(own[: data.max_objects], data.max_objects).astype(np.float32)
        if self._config.model.radar.enabled:
            crop = geometry.after_mirroring(seen.crop, source.shape[1]) if view.mirrored else seen.crop
            painted = radar_pillars(self._config, frame, source, crop / STRIDE)
            painted[..., 1] *= -1 if view.mirrored else 1
            margins = radar.depth_margins(real["box"], real["size"], real["alpha"], calib)
            matched = radar.matched(painted, real["box"], real["depth"], margins, self._config.model.radar.depth_unit)
            example |= {"pc_dep": painted, "pc_hm": matched}
        return {name: np.float32(x) if np.result_type(x) == np.float64 else x for name, x in example.items()}

    def _view(self, source: tuple[int, ...], rng: np.random.Generator) -> _View:
        data, augment, extent = self._config.data, self._config.augment, np.array(source[1::-1])
        view = _View(extent / 2, geometry.full_span(source, data.size, data.whole_frame))
        if not self._training:
            return view
        view = view._replace(degrees=_bounded(rng, augment.rotation_std), mirrored=rng.random() < augment.flip)
        if not augment.random_crop:
            return self._jittered(view, rng)
        borders = np.array([next(_BORDER >> n for n in range(9) if side > 2 * (_BORDER >> n)) for side in extent])
        scale = rng.choice(_SCALES)
        return view._replace(centre=rng.integers(borders, extent - borders), span=view.span * scale, scale=scale)

    def _jittered(self, view: _View, rng: np.random.Generator) -> _View:
        shift, spread = self._config.augment.shift, self._config.augment.scale
        centre = view.centre + view.span * np.array([_bounded(rng, shift), _bounded(rng, shift)])
        scale = 1 + np.clip(rng.normal(0, spread), -spread, spread)
        return view._replace(centre=centre, span=view.span * scale, scale=view.scale * scale)

    def _seen(self, frame: Frame, source: np.ndarray, view: _View, rng: np.random.Generator) -> _Seen:
        size, augment, width = self._config.data.size, self._config.augment, source.shape[1]
        crop = geometry.similarity(view.centre, view.span, size, view.degrees)
        image = geometry.warped(source, geometry.after_mirroring(crop, width) if view.mirrored else crop, size)
        if self._training and augment.colour:
            image = colour.jitter(image, rng, *[augment.colour] * 3, hue=0)  # type: ignore[misc]
            image = cv2.transform(image, np.column_stack([np.eye(3), 255 * _LIGHTING @ rng.normal(0, 0.1, 3)]))
        objects = frame.objects.mirrored(width) if view.mirrored else frame.objects
        if view.mirrored and "velocity" in objects and not self._config.model.radar.enabled:
            objects = objects.having(velocity=objects["velocity"] * np.nan)
        return _Seen(image, objects.mapped(crop), crop)

    def _previous(
        self, frames: list[Frame], place: int, source: np.ndarray, view: _View, rng: np.random.Generator
    ) -> _Seen:
        """In training, any frame nearby. A jittered crop fakes motion, as a still image needs."""
        augment, other = self._config.augment, max(place - 1, 0)
        if self._training:
            ends = (frames[place].number - augment.frame_gap, frames[place].number + augment.frame_gap + 1)
            first, past = (bisect_left(frames, end, key=lambda frame: frame.number) for end in ends)
            other = int(rng.integers(first, past))
            view = view if augment.same_crop and other != place else self._jittered(view, rng)
        return self._seen(frames[other], source if other == place else frames[other].read(), view, rng)

    def _partly_forgotten(self, past: list[_Seen], rng: np.random.Generator) -> list[_Seen]:
        """Labelled objects are hardly ever new, so history attention would not learn to start a track."""
        history = self._config.model.history
        if not (self._training and history.frames and rng.random() < history.forget):
            return past
        ids = np.unique(np.concatenate([seen.objects["id"] for seen in past]))
        kept = ids[rng.random(len(ids)) < rng.uniform(-1, 1)]  # Half of the time none, as in a video's first frame.
        return [seen._replace(objects=seen.objects.only(np.isin(seen.objects["id"], kept))) for seen in past]

    def _past(self, past: list[_Seen], rng: np.random.Generator) -> tuple[dict[str, np.ndarray], dict[int, np.ndarray]]:
        """The inputs that tell of earlier frames, and the centres that the last one's tracks have on the grid."""
        history, prior = self._config.model.history, self._config.augment.prior
        noise = (prior.jitter, prior.lost, prior.false) if self._training else (0, 0, 0)
        centres, masks = [], []
        for seen in past:
            heat, objects = targets.noisy_prior(seen.objects, self._config.data.size, noise, rng)
            # CenterTrack aims at the true centre unless the peak is lost, and history attention does the opposite.
            own = (
                np.where(objects["lost"][:, None] != bool(history.frames), objects["seemed"], objects.middles) / STRIDE
            )
            centres.append(filled(own[: history.slots], history.slots))
            masks.append(np.arange(history.slots) < len(own))
        inputs = {"pre_img": past[-1].image, "pre_hm": heat, "history_images": np.stack([x.image for x in past])}
        inputs |= {"history_centres": np.stack(centres), "history_mask": np.stack(masks)}
        return inputs, dict(zip(objects["id"].tolist(), own, strict=True))


def _bounded(rng: np.random.Generator, spread: float) -> float:
    return float(np.clip(rng.normal(0, spread), -2 * spread, 2 * spread))
