"""Targets, losses, decoding, tracking and radar features beside the originals'."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.recipes.track import decode, geometry, heatmaps, losses, radar, targets
from jaxtrain.recipes.track.heads import HEAD_GROUPS, Outputs, head_weights
from jaxtrain.recipes.track.objects import FLIPPED_JOINTS, Objects
from jaxtrain.recipes.track.tracker import Tracker
from tests.support import reference

TARGETS, LOSSES, DECODED, RADAR = (reference(f"track/{x}.npz") for x in ("targets", "losses", "decode", "radar"))
CONFIG = jaxtrain.load_config("track:mot17", {"model.heads": list(HEAD_GROUPS), "loss.rot_over_all_slots": True})
HEADS, SIZE, GRID = head_weights(CONFIG), (64, 96), (16, 24)
CROP = geometry.central_crop((256, 384), SIZE, whole_frame=False)
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def channels_last(x):
    return np.moveaxis(x, 1, -1) if x.ndim == 4 else x


RAW = {head: channels_last(LOSSES[f"raw_{head}"]) for head in HEADS}
BATCH = {name: channels_last(x) for name, x in TARGETS.items() if not name.startswith(("ann_", "pre_"))}


def test_gaussians_and_crops():
    values, heat = reference("track/gaussian.npz"), np.zeros(GRID, np.float32)
    close(heatmaps.gaussian_radii(values["hw"]), values["radius"])
    for splat in values["splats"].astype(int):
        heatmaps.draw_gaussian(heat, *splat)
    close(heat, values["heatmap"])
    for (x, y, span, degrees), expected in zip(values["affine_args"], values["affine"], strict=True):
        close(geometry.crop_matrix((x, y), span, SIZE, degrees), expected, atol=1e-4)


def labelled(image, prefix):
    given = {name.removeprefix("ann_"): x[image] for name, x in TARGETS.items() if name.startswith("ann_")}
    boxes, crowds = TARGETS[f"{prefix}_bbox"][image], given["iscrowd"] > 0
    return Objects.from_labels(
        boxes + np.pad(boxes[:, :2], ((0, 0), (2, 0))),
        [{4: 1, 9: -1}.get(category, category - 1) for category in given["category"]],
        TARGETS[f"{prefix}_track_id"][image],
        crowds | (given["category"] > 3),
        crowd=crowds,
        **{name: given[key] for name, key in (("size", "dim"), ("centre", "amodel_center"), ("joints", "keypoints"))},
        **{name: given[key] for name, key in (("depth", "depth"), ("alpha", "alpha"), ("attribute", "attributes"))},
        velocity=np.where(given["velocity"] > -1000, given["velocity"], np.nan),
    )


@pytest.mark.parametrize("image", [0, 1])
def test_targets_of_all_heads(image):
    previous = labelled(image, "pre").select(TARGETS["pre_present"][image]).transform(CROP)
    prior, previous = heatmaps.render_noisy_prior(previous, SIZE, heatmaps.PriorNoise(), np.random.default_rng(0))
    close(prior[..., 0], TARGETS["pre_hm"][image, 0])
    earlier = dict(zip(previous["id"], previous.box_centres / 4, strict=True))
    ours = targets.make_targets(labelled(image, "ann").transform(CROP / 4), GRID, 3, HEADS, 8, earlier)
    assert ours.keys() == BATCH.keys()
    order = np.argsort(-BATCH["mask"][image], kind="stable")  # The original leaves a slot empty for what it skips.
    for name, x in ours.items():
        expected = BATCH[name][image]
        close(x, expected if name in ("hm", "hm_hp") else expected.reshape(8, -1)[order].reshape(x.shape), err_msg=name)


@jax.jit
def loss_and_gradients(raw, batch):
    def total(raw):
        loss = losses.weighted_loss(losses.LossSettings.from_config(CONFIG), [Outputs.from_maps(raw)], batch)
        return loss.value, {"loss_tot": loss.value, **loss.metrics}

    return jax.grad(total, has_aux=True)(raw)


def test_losses_and_their_gradients():
    gradients, terms = loss_and_gradients(RAW, BATCH)
    assert len(terms) == 16
    for name, term in terms.items():
        close(term, LOSSES[name], err_msg=name)
    for head, gradient in gradients.items():
        close(gradient, channels_last(LOSSES[f"grad_{head}"]), err_msg=head)
    close(
        jax.jit(lambda: losses.loss_terms(Outputs.from_maps(RAW), BATCH, ["rot"]))()["rot"],
        LOSSES["loss_rot_valid_only"],
    )


def test_losses_without_objects():
    gradients, terms = loss_and_gradients(RAW, jax.tree.map(np.zeros_like, BATCH))
    for name, term in terms.items():
        close(term, LOSSES[name.replace("loss_", "empty_")], err_msg=name)
    assert all(np.isfinite(x).all() for x in gradients.values())


DECODED_HEADS = {"ddd": ("tracking", *HEAD_GROUPS["ddd"], "nuscenes_att", "velocity"), "pose": HEAD_GROUPS["pose"]}
DECODED_HEADS |= {"amodal": ("tracking", "ltrb_amodal"), "ltrb": ("ltrb",)}


def peaks_of(raw, flip=False):
    outputs = decode.activate(Outputs.from_maps(raw))
    return decode.top_peaks(decode.average_with_flipped(outputs) if flip else outputs, 10)


@pytest.mark.parametrize("case", DECODED_HEADS)
def test_decoding(case):
    peaks = jax.device_get(jax.jit(peaks_of)({head: RAW[head] for head in ("hm", "reg", "wh", *DECODED_HEADS[case])}))
    columns = {"scores": "score", "clses": "label", "cts": "point", "bboxes": "box", "kps_score": "pose_score"}
    for image in (0, 1):
        found = {name: x[image] for name, x in peaks.items()}
        objects = decode.peaks_to_objects(found)
        found |= {key: objects[name] for key, name in columns.items() if name in objects}
        found |= {"hps": objects["joints"][..., :2].reshape(10, -1)} if case == "pose" else {}
        found |= {"xs": found["cts"][:, 0], "ys": found["cts"][:, 1], "bboxes_amodal": found["bboxes"]}
        for name in (name for name in DECODED if name.startswith(f"{case}_")):
            close(found[name.removeprefix(f"{case}_")], DECODED[name][image], err_msg=name)
        if case == "ddd":
            objects = decode.to_frame_coordinates(objects, CROP / 4, DECODED["calib"])
            np.testing.assert_equal(objects["label"] + 1, DECODED["post_class"][image])
            posts = {"ct": "point", "tracking": "tracking", "bbox": "box", "alpha": "alpha", "loc": "location"}
            for key, name in (posts | {"rot_y": "yaw"}).items():
                close(objects[name], DECODED[f"post_{key}"][image], atol=1e-3, err_msg=key)


def test_a_flip_test_of_a_network_that_mirrors_perfectly_changes_nothing():
    plain = {head: x[:1] for head, x in RAW.items()}
    mirrored = {head: x[:, :, ::-1] if head in ("hm", "wh", "dep", "dim") else 0 * x for head, x in plain.items()}
    mirrored["amodel_offset"] = plain["amodel_offset"][:, :, ::-1] * [-1, 1]
    mirrored["hm_hp"] = plain["hm_hp"][:, :, ::-1, FLIPPED_JOINTS]
    joints = plain["hps"].reshape(1, *GRID, 17, 2)[:, :, ::-1, FLIPPED_JOINTS]
    mirrored["hps"] = (joints * [-1, 1]).reshape(plain["hps"].shape)
    both = {head: np.concatenate([x, mirrored[head]], dtype=np.float32) for head, x in plain.items()}
    jax.tree.map(close, jax.jit(partial(peaks_of, flip=True))(both), jax.jit(peaks_of)(plain))


def detections(rows):
    return Objects(
        score=rows[:, 1], label=rows[:, 2].astype(int), point=rows[:, 3:5], tracking=rows[:, 5:7], box=rows[:, 7:]
    )


@pytest.mark.parametrize(("max_age", "key"), [(0, "ids"), (3, "ids_max_age_3")])
def test_greedy_tracking(max_age, key):
    values, tracker = reference("track/tracker.npz"), Tracker(0.4, max_age=max_age)
    rows, ids = values["detections"], np.full(len(values[key]), -1)
    for frame in np.unique(rows[:, 0]):
        tracked = tracker.step(detections(rows).with_columns(row=np.arange(len(rows))).select(rows[:, 0] == frame))
        ids[tracked["row"]] = tracked["id"]
    np.testing.assert_equal(ids, values[key])


def in_a_row(*places):
    return detections(np.reshape([(0, 0.9, 0, x, 0, 0, 0, x - 5, -5, x + 5, 5) for x in places], (-1, 11)))


@pytest.mark.parametrize(("matching", "ids"), [("greedy", [2, 3]), ("hungarian", [1, 2])])
def test_hungarian_matching_finds_the_pairs_that_greed_misses(matching, ids):
    tracker = Tracker(0, matching)
    tracker.step(in_a_row(0, 10))
    assert tracker.step(in_a_row(6, 16))["id"].tolist() == ids


def test_public_detections_start_tracks_and_are_not_needed_to_continue_them():
    tracker = Tracker(0)
    assert tracker.step(in_a_row(0, 4, 100), np.array([[5, 0], [50, 0]]))["point"].tolist() == [[4, 0]]
    assert tracker.step(in_a_row(100, 5), np.zeros((0, 2)))["id"].tolist() == [1]


@given(st.lists(st.lists(st.integers(0, 60), max_size=6), max_size=6), st.sampled_from(["greedy", "hungarian"]))
def test_every_sure_detection_gets_an_id_of_its_own(frames, matching):
    tracker = Tracker(0.5, matching, max_age=2)
    for places in frames:
        assert len(set(tracker.step(in_a_row(*places))["id"])) == len(places)


@given(st.integers(0, 2**32 - 1))
def test_mirroring_twice_changes_nothing(seed):
    objects = labelled(1, "ann").transform(
        geometry.crop_matrix(np.random.default_rng(seed).uniform(0, 99, 2), 50, SIZE)
    )
    jax.tree.map(close, dict(objects.flip(96).flip(96)), dict(objects))


def test_radar_pillars_and_their_association():
    painted = radar.render_pillars(RADAR["points"], RADAR["calib"], RADAR["affine"], (56, 100), (1.5, 0.2, 0.2))
    close(painted, np.moveaxis(RADAR["pc_dep"], 0, -1))
    margins = radar.frustum_margins(RADAR["gt_boxes"], RADAR["gt_dim"], RADAR["gt_alpha"], RADAR["calib"])
    close(margins, RADAR["gt_threshold"])
    matched = radar.associate(painted, RADAR["gt_boxes"], RADAR["gt_depth"], margins, 60)
    close(matched, np.moveaxis(RADAR["pc_hm_train"], 0, -1))

    raw = {head: channels_last(RADAR[f"raw_{head}"]) for head in ("hm", "wh", "dep", "dim", "rot")}
    depth_unit = jaxtrain.load_config("track:centerfusion").model.radar.depth_unit

    @jax.jit
    def associate(raw, pillar_maps, calibs):
        return radar.associate_with_predictions(Outputs.from_maps(raw), pillar_maps, calibs, 5, depth_unit)

    inside = associate(raw, painted[None], RADAR["calib"][None])
    close(inside[0], np.moveaxis(RADAR["pc_hm_eval"], 0, -1))


def test_a_box_across_the_left_edge_gets_its_radar_and_no_points_or_boxes_give_none():
    painted, boxes, one = np.zeros((8, 8, 3), np.float32), np.array([[-3.0, -3, 4, 4]]), np.ones(1)
    painted[2, 2] = 30, 1, 2
    assert radar.associate(painted, boxes, 30 * one, one, 60)[0, 0].tolist() == [0.5, 1, 2]
    assert not radar.associate(painted, boxes[:0], one[:0], one[:0], 60).any()
    assert not radar.render_pillars(np.zeros((0, 5)), RADAR["calib"], RADAR["affine"], (8, 8), (1, 1, 1)).any()
