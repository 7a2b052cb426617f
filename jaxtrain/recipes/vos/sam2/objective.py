"""The training loss of a batch of clips.

Each object of each clip is one of O rows. The T frames are scanned in the order of the prompt plan, so one compiled
program serves every plan.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.masks import VOID
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.vos.sam2.losses import Candidates, LossTerms, round_loss
from jaxtrain.recipes.vos.sam2.model import (
    ABSENT_LOGIT,
    GIVEN_LOGIT,
    POINTER_REACH,
    RECENT_ENTRIES,
    Features,
    Memory,
    Sam2,
    is_ambiguous,
    no_points,
    take_each,
)
from jaxtrain.recipes.vos.sam2.prompt_encoder import NO_POINT
from jaxtrain.recipes.vos.sam2.prompt_sampling import PointSampler, PromptPlan, PromptSettings, draw_plan
from jaxtrain.trees import Variables

TERMS = ("focal", "dice", "iou", "presence")


@dataclass(frozen=True)
class LossWeights:
    focal: float
    dice: float
    iou: float
    presence: float


@dataclass(frozen=True)
class TrainingSettings:
    prompts: PromptSettings
    weights: LossWeights
    max_objects: int
    rematerialise: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        prompts, weights = settings_from(PromptSettings, config.train), settings_from(LossWeights, config.loss.weights)
        return cls(prompts, weights, config.data.max_objects, config.model.rematerialise)


class Round(NamedTuple):
    """The latest decoder round on a frame, with the losses of all its rounds so far."""

    logits: Array  # (O, S / 4, S / 4)
    full_size: Array  # (O, S, S)
    score: Array
    pointer: Array
    terms: LossTerms


class FrameResult(NamedTuple):
    terms: LossTerms
    iou: Array  # (O,): of the last round's mask with the truth.
    score: Array
    logits: Array  # (O, S, S)
    features: Array  # (O, h, w, D): the encoder's map at stride 16, which a clip's objects share.


class _Frame(NamedTuple):
    time: Array
    features: Features  # With one row for each object.
    truth: Array  # Boolean (O, S, S).
    labelled: Array  # Boolean (O, S, S): false where the truth is void.


@dataclass(frozen=True)
class ClipPass:
    """The network's way through a batch of clips."""

    model: Sam2
    settings: TrainingSettings
    variables: Variables
    plan: PromptPlan
    sampler: PointSampler
    dropout_keys: Array  # (B,)

    def run(self, frames: Array, truth: Array, labelled: Array) -> FrameResult:
        """Takes frames (B, T, S, S, 3) and boolean truth and labelled (T, O, S, S). The results are (T, O)."""
        order, objects_per_clip = self._order, truth.shape[1] // len(frames)
        features = self._encode(frames.swapaxes(0, 1)[order], order)
        width, tokens = features.top.shape[-1], features.top.shape[-2] ** 2
        slots = len(order) - 1  # Nothing reads the frame that is run last.
        entries = jnp.zeros((truth.shape[1], slots, tokens, width // 4), self.model.dtype)
        pointers = jnp.zeros((truth.shape[1], slots, width), self.model.dtype)

        def step(stored: tuple[Array, Array], inputs: tuple[Array, _Frame]) -> tuple[tuple[Array, Array], FrameResult]:
            turn, frame = inputs
            frame = frame._replace(features=jax.tree.map(lambda x: x.repeat(objects_per_clip, 0), frame.features))
            last = self._decode_frame(frame, self._memory(*stored, turn))
            projected = self._net.project_for_memory(frame.features.top)
            entry = self._net.remember(projected, jax.nn.sigmoid(last.full_size), last.score)
            is_slot = jnp.arange(slots) == turn
            stored = (
                jnp.where(is_slot[:, None, None], entry[:, None], stored[0]),
                jnp.where(is_slot[:, None], last.pointer[:, None], stored[1]),
            )
            iou = _iou(last.full_size > 0, frame)
            return stored, FrameResult(last.terms, iou, last.score, last.full_size, frame.features.top)

        inputs = jnp.arange(len(order)), _Frame(order, features, truth[order], labelled[order])
        _, results = lax.scan(self._maybe_remat(step), (entries, pointers), inputs)
        return jax.tree.map(lambda x: x[jnp.argsort(order)], results)

    @property
    def _net(self) -> Sam2:
        return self.model.bind(self.variables)  # Bound at each use, because a bound module must not enter a scan.

    @property
    def _order(self) -> Array:
        """The frames' times in the order in which they are run: the starting frames first."""
        return jnp.argsort(~self.plan.starts, stable=True)

    def _maybe_remat(self, function: Callable) -> Callable:
        return jax.checkpoint(function, prevent_cse=False) if self.settings.rematerialise else function

    def _keys(self, time: Array, per_clip: int) -> Array:
        """Returns a dropout key for each of `per_clip` rows of each clip."""
        return jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, time), per_clip))(
            self.dropout_keys
        ).ravel()

    def _encode(self, images: Array, times: Array) -> Features:
        """From images (T, B, S, S, 3) to features (T, B, ...)."""
        keys = jax.vmap(lambda time: self._keys(time, 1))(times)
        if self.settings.rematerialise:
            return lax.map(self._maybe_remat(lambda frame: self._net.encode(*frame)), (images, keys))
        features = self._net.encode(lax.collapse(images, 0, 2), keys.ravel())
        return jax.tree.map(lambda x: x.reshape(*images.shape[:2], *x.shape[1:]), features)

    def _memory(self, entries: Array, pointers: Array, turn: Array) -> Memory:
        """Says which of the frames that were run before this `turn` it reads. Slots are in the order of the turns."""
        times = self._order[:-1]
        distances, is_stored = self._order[turn] - times, jnp.arange(len(times)) < turn
        is_prompted = (self.plan.starts | self.plan.corrected)[times]
        reach = min(len(self._order), POINTER_REACH)

        def for_each_object(values: Array) -> Array:
            return jnp.broadcast_to(values, pointers.shape[:2])

        return Memory(
            entries,
            for_each_object(jnp.where(is_prompted, 0, distances)),
            for_each_object(is_stored & (is_prompted | (distances <= RECENT_ENTRIES))),
            pointers,
            for_each_object(distances / (reach - 1)),
            for_each_object(is_stored & (is_prompted | (distances < reach))),
        )

    def _decode_frame(self, frame: _Frame, memory: Memory) -> Round:
        plan, objects, top = self.plan, len(frame.truth), frame.features.top
        is_start = plan.starts[frame.time]

        def read_memory() -> Array:
            keys = self._keys(frame.time, objects // len(self.dropout_keys))
            return self._net.read_memory(self._net.prepare_reading(top, keys), memory, keys, differentiable=True)

        image = lax.cond(is_start, lambda: self._net.without_memory(top), read_memory)
        first_points = self.sampler.first_points(frame.time, frame.truth, frame.labelled, plan.uses_boxes)
        gets_mask = is_start & plan.uses_masks
        points = jnp.where(is_start & ~gets_mask, first_points, NO_POINT)

        # A given mask takes the same decoder pass as any other prompt, for its pointer alone.
        mask_prompt = self._net.dense_prompt(self._net.mask_as_logits(frame.truth))
        prompted = jnp.where(gets_mask, top + mask_prompt, image + self._net.dense_prompt(None))
        first = self._round(frame, prompted, points, is_ambiguous(points) & ~gets_mask)
        first = optax.tree.where(gets_mask, self._given_mask(frame, first), first)
        if not self.settings.prompts.corrections or self.settings.prompts.mask_chance == 1:
            return first
        return lax.cond(plan.corrected[frame.time], lambda: self._corrected(frame, image, points, first), lambda: first)

    def _round(self, frame: _Frame, image: Array, points: Array, ambiguous: Array) -> Round:
        decoded = self._net.decode(image, points)
        choice = self._net.choose(decoded, ambiguous)
        masks = jnp.where(
            decoded.score[:, None, None, None] > 0, self._net.masks(decoded, frame.features), ABSENT_LOGIT
        )

        @jax.checkpoint  # The full-size maps of four candidates are cheaper to compute again than to keep.
        def at_full_size(masks: Array, ious: Array, score: Array) -> tuple[Array, LossTerms]:
            full_size = bilinear(masks, frame.truth.shape[1:], aligned=False, axes=(2, 3))
            terms = self._loss(Candidates(full_size, ious, choice.candidates, score), frame)
            return take_each(full_size, choice.best), terms

        full_size, terms = at_full_size(masks, decoded.ious, decoded.score)
        return Round(take_each(masks, choice.best), full_size, decoded.score, choice.pointer, terms)

    def _given_mask(self, frame: _Frame, decoded: Round) -> Round:
        full_size = jnp.where(frame.truth, GIVEN_LOGIT, -GIVEN_LOGIT)
        score = jnp.where(frame.truth.any((1, 2)), GIVEN_LOGIT, -GIVEN_LOGIT)
        ones = jnp.ones((len(score), 1))
        terms = self._loss(Candidates(full_size[:, None], ones, ones > 0, score), frame)
        return Round(decoded.logits, full_size, score, self._net.pointer_if_present(decoded.pointer, score), terms)

    def _corrected(self, frame: _Frame, image: Array, first_points: Array, first: Round) -> Round:
        """Adds one click after another, each on a pixel that the round before has wrong."""
        corrections = self.settings.prompts.corrections

        def add_click(state: tuple[Array, Round], number: Array) -> tuple[tuple[Array, Round], None]:
            points, earlier = state
            click = self.sampler.correction(frame.time, number, frame.truth, frame.labelled, earlier.full_size > 0)
            is_next_slot = jnp.arange(points.shape[1]) == (points[..., 2] != NO_POINT).sum(1, keepdims=True)
            points = jnp.where(is_next_slot[..., None], click[:, None], points)
            later = self._round(frame, image + self._net.dense_prompt(earlier.logits), points, is_ambiguous(points))
            return (points, later._replace(terms=optax.tree.add(earlier.terms, later.terms))), None

        points = jnp.concatenate([first_points, no_points(len(image), corrections)], axis=1)
        # Most frames are not corrected, and a branch reserves room for its residuals even when it is not taken.
        (_, last), _ = lax.scan(
            jax.checkpoint(add_click, prevent_cse=False), (points, first), jnp.arange(1, corrections + 1)
        )
        return last

    def _loss(self, candidates: Candidates, frame: _Frame) -> LossTerms:
        weights = self.settings.weights
        return round_loss(candidates, frame.truth, frame.labelled, weights.focal / (weights.dice or 1))


def _iou(predicted: Array, frame: _Frame) -> Array:
    union = ((predicted | frame.truth) & frame.labelled).sum((1, 2))
    return jnp.where(union > 0, (predicted & frame.truth).sum((1, 2)) / jnp.maximum(union, 1), 1.0)


def clip_loss(model: Sam2, settings: TrainingSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    """Sums the terms over each object's frames and rounds, and averages them over objects and then over clips."""
    clips, frames = batch["labels"].shape[:2]
    numbers = jnp.arange(1, settings.max_objects + 1)
    labels = batch["labels"].swapaxes(0, 1).repeat(settings.max_objects, axis=1)
    truth = labels == jnp.tile(numbers, clips)[:, None, None]

    prompt_keys = context.drawing_for("prompts").keys
    sampler = PointSampler(
        settings.prompts, jax.vmap(lambda key: jax.random.split(key, len(numbers)))(prompt_keys).ravel()
    )
    plan = draw_plan(settings.prompts, context.shared_key, frames)
    results = ClipPass(model, settings, variables, plan, sampler, context.keys).run(
        batch["frames"], truth, labels != VOID
    )

    is_object = numbers <= batch["object_count"][:, None]

    def per_clip(values: Array) -> Array:
        """Returns each clip's mean (B,) of its objects' values (O,)."""
        return jnp.where(is_object, values.reshape(clips, -1), 0).sum(1) / jnp.maximum(batch["object_count"], 1)

    terms = {name: per_clip(getattr(results.terms, name).sum(0)).mean() for name in TERMS}
    tracked_iou = jnp.where(plan.starts[:, None], 0, results.iou).sum(0) / jnp.maximum((~plan.starts).sum(), 1)
    metrics = {f"loss_{name}": term for name, term in terms.items()} | {
        "iou": Average.from_model_output(per_clip(tracked_iou), mask=(batch["object_count"] > 0) & ~plan.starts.all()),
        "missed": per_clip((results.terms.missed > 0).mean(0)).mean(),
        "objects": batch["object_count"].mean(),
    }
    weighted = [getattr(settings.weights, name) * term for name, term in terms.items()]
    outputs = {
        "logits": results.logits.reshape(frames, clips, -1, *truth.shape[2:]).swapaxes(0, 1),
        "features": results.features[:, :: settings.max_objects].swapaxes(0, 1),
    }
    return Loss(jnp.stack(weighted).sum(), metrics, outputs=outputs)
