"""The networks, the assignment, the losses, decoding and the schedule beside the original's."""

import argparse
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.engine.optim.schedules import make_schedule
from jaxtrain.engine.task import Context
from jaxtrain.recipes.detect import inference, losses
from jaxtrain.recipes.detect.assignment import assign_anchors
from jaxtrain.recipes.detect.boxes import decode_boxes, make_anchors
from jaxtrain.recipes.detect.model import FreeYolo, Outputs, load_pretrained_backbone, make_model
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import from_torch, to_torch
from tests.support import noise, original_tensors, reference

pytestmark = pytest.mark.slow

MODELS, SIMOTA = reference("detect/models.npz"), reference("detect/simota_loss.npz")
ANCHORS = make_anchors((128, 128))
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def shapes_of(size, classes):
    return jax.eval_shape(FreeYolo(size, classes).init, jax.random.key(0), np.zeros((1, 32, 32, 3)))


def tensors_of(size):
    return original_tensors(MODELS[f"{size}_keys"], MODELS[f"{size}_shapes"])


def outputs_of(values):
    return Outputs(values["reg"], values["obj"], values["cls"])


@pytest.mark.parametrize(
    ("size", "count"), [("nano", 1_978_791), ("tiny", 6_169_695), ("large", 44_080_543), ("huge", 78_869_895)]
)
def test_the_networks_in_both_batch_norm_modes(size, count):
    assert sum(x.size for x in jax.tree.leaves(shapes_of(size, 80)["params"])) == count
    model, variables = FreeYolo(size, 3), from_torch(shapes_of(size, 3), tensors_of(size), size)
    images = MODELS["image"].transpose(0, 2, 3, 1)[..., ::-1]  # The original was given BGR.
    running = jax.jit(model.apply)(variables, images)
    live, mutable = jax.jit(partial(model.apply, mutable=["batch_stats"]))(variables, images)
    for found, name, tolerance in ((running, "eval", 1e-4), (live, "train", 5e-3)):
        expected = MODELS[f"{size}_{name}"]
        np.testing.assert_allclose(np.concatenate(found, -1), expected, atol=tolerance * abs(expected).max())
    np.testing.assert_allclose(
        to_torch(mutable)[MODELS[f"{size}_bn_key"].item()], MODELS[f"{size}_bn_after"], rtol=1e-3
    )


def test_the_loss_and_gradients_of_a_whole_network():
    expected = reference("detect/tiny_gradients.json")
    config = jaxtrain.load_config("detect:tiny", {"precision": "fp32"})
    config.data.update(size=128, classes=["a", "b", "c"])
    variables = from_torch(shapes_of("tiny", 3), tensors_of("tiny"), "tiny")
    batch = {
        "image": (128 + 50 * noise("image", (4, 128, 128, 3))).clip(0, 255).astype(np.uint8),
        "boxes": SIMOTA["gt_boxes"],
        "labels": np.where(SIMOTA["gt_valid"], SIMOTA["gt_labels"] % 3, -1),
    }

    detection_loss = partial(losses.detection_loss, make_model(config), losses.LossSettings.from_config(config))

    def loss(params):
        return detection_loss(variables | {"params": params}, batch, Context(0, None, None)).value

    value, gradients = jax.jit(jax.value_and_grad(loss))(variables["params"])
    assert value == pytest.approx(expected["loss"], rel=1e-4)
    norms = {name: np.linalg.norm(x) for name, x in to_torch({"params": gradients}).items()}
    assert norms == pytest.approx(expected["norms"], rel=0.02)


def test_the_originals_checkpoint_loads_whole_and_as_a_backbone(tmp_path):
    torch, tensors, shapes = pytest.importorskip("torch"), tensors_of("nano"), shapes_of("nano", 3)
    state = {key: torch.tensor(x) for key, x in tensors.items()} | {
        "backbone.conv1.1.num_batches_tracked": torch.tensor(1)
    }
    saved = {"model": state, "epoch": 9, "mAP": np.float64(30.5), "args": argparse.Namespace(version="yolo_free_nano")}
    torch.save(saved, tmp_path / "nano.pth")
    np.testing.assert_equal(to_torch(Weights(tmp_path / "nano.pth").load(shapes, {})[0]), tensors)
    backbone = {key: x for key, x in tensors.items() if key.startswith("backbone.")}
    torch.save(
        {key.removeprefix("backbone."): torch.tensor(x) for key, x in backbone.items()}, tmp_path / "imagenet.pth"
    )
    np.testing.assert_equal(
        to_torch(load_pretrained_backbone(FreeYolo("nano", 1), str(tmp_path / "imagenet.pth"), shapes)), backbone
    )


def test_assignment_losses_and_gradients():
    outputs, boxes = outputs_of(SIMOTA), SIMOTA["gt_boxes"]
    labels = np.where(SIMOTA["gt_valid"], SIMOTA["gt_labels"], -1)
    np.testing.assert_equal((ANCHORS.points, ANCHORS.strides[:, 0]), (SIMOTA["anchors"], SIMOTA["strides"]))
    close(decode_boxes(outputs.offsets, ANCHORS), SIMOTA["boxes"])
    box, overlap = assign_anchors(outputs, ANCHORS, boxes, labels)
    np.testing.assert_array_equal(box, SIMOTA["matched_gt"])
    close(overlap, SIMOTA["matched_iou"])

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def total(outputs, labels):
        terms = losses.loss_terms(outputs, ANCHORS, boxes, labels)
        return terms["loss_obj"] + terms["loss_cls"] + 5 * terms["loss_box"], terms

    (value, terms), gradients = total(outputs, labels)
    for name, found in {
        **terms,
        "losses": value,
        **dict(zip(("grad_reg", "grad_obj", "grad_cls"), gradients, strict=True)),
    }.items():
        close(found, SIMOTA[name], err_msg=name)
    close(total(outputs, np.full_like(labels, -1))[0][0], SIMOTA["losses_all_empty"])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(total(jax.tree.map(lambda x: 1e3 * x, outputs), labels)))


assigned = jax.jit(lambda boxes, labels: assign_anchors(outputs_of(SIMOTA), ANCHORS, boxes, labels))


@given(st.permutations(range(9)), st.integers(0, 99))
def test_padding_and_the_order_of_boxes_change_no_assignment(order, seed):
    boxes = np.hstack([SIMOTA["gt_boxes"], np.random.default_rng(seed).uniform(0, 128, (4, 3, 4))])
    labels = np.hstack([np.where(SIMOTA["gt_valid"], SIMOTA["gt_labels"], -1), np.full((4, 3), -1)])
    box = np.asarray(assigned(boxes[:, order], labels[:, order]).box_index)
    np.testing.assert_array_equal(np.where(box >= 0, np.take(order, box), -1), SIMOTA["matched_gt"])


def test_a_crowded_batch_is_assigned_in_little_memory():
    anchors = make_anchors((640, 640))
    outputs = Outputs(*(jax.ShapeDtypeStruct((16, 8400, width), np.float32) for width in (4, 1, 80)))
    program = jax.jit(lambda outputs, boxes, labels: assign_anchors(outputs, anchors, boxes, labels))
    compiled = program.lower(outputs, np.zeros((16, 300, 4)), np.zeros((16, 300), int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.parametrize(("name", "threshold", "most"), [("default", 0.005, 1000), ("strict", 0.5, 40)])
def test_decoding_with_nms(name, threshold, most):
    values = reference("detect/decode_nms.npz")
    batch = jax.jit(lambda x: inference.top_candidates(x, ANCHORS, most))(
        Outputs(*(x[None] for x in outputs_of(values)))
    )
    found = inference.non_max_suppression(jax.device_get(batch).select(0), threshold, 0.6)
    for field, ours in found._asdict().items():
        close(ours, values[f"{name}_{field}"], err_msg=field)


def test_mirrored_outputs_decode_to_mirrored_boxes_at_mirrored_anchors():
    anchors, width = make_anchors((64, 96)), 96
    offsets = np.random.default_rng(0).standard_normal((1, len(anchors.points), 4), np.float32)
    # The anchors' own positions stand in for the logits, to show where each one has gone.
    seen = Outputs(jax.numpy.asarray(offsets), np.arange(offsets.shape[1])[None, :, None], anchors.points[None])
    restored = inference.mirror_outputs(seen, anchors)
    close(restored.classes[0] * [-1, 1] + [width, 0], anchors.points)
    x1, y1, x2, y2 = decode_boxes(offsets, anchors)[0, restored.objectness.ravel()].T
    close(decode_boxes(restored.offsets, anchors)[0].T, [width - x2, y1, width - x1, y2], atol=1e-4)


def test_resizing():
    values = reference("detect/resize.npz")
    for side in (16, 28, 56):
        image, boxes = losses.resize_batch(values["image"].transpose(0, 2, 3, 1), values["boxes"], side)
        np.testing.assert_allclose(image.transpose(0, 3, 1, 2), values[f"image_{side}"], atol=1e-3)
        close(boxes, values[f"boxes_{side}"])
    found = [inference.letterbox(np.zeros((*size, 3), np.uint8), 640).shape[:2] for size in values["val_hw"]]
    np.testing.assert_array_equal(found, values["val_padded_hw"])


@pytest.mark.parametrize(("preset", "epochs", "lr"), [("coco", 301, 0.01), ("widerface", 101, 0.001)])
def test_the_learning_rate_warms_up_by_step_and_then_falls_by_epoch(preset, epochs, lr):
    config, epoch = jaxtrain.load_config(f"detect:{preset}"), 1848
    updates = np.arange(epochs * epoch)
    cosine = 0.05 + 0.95 * (1 + np.cos(np.pi * np.minimum(updates // epoch / (epochs - 15), 1))) / 2
    expected = lr * np.where(updates < epoch, 0.00066667 + (1 - 0.00066667) * updates / epoch, cosine)
    found = make_schedule(config.schedule, config.optimizer.lr, len(updates), 1.0, epoch)(updates)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert config.epochs == epochs


def test_a_size_is_drawn_every_ten_micro_batches():
    config = jaxtrain.load_config("detect:coco", {"accumulate": 2})
    sizes = np.array([losses.input_size_at(config, step) for step in range(1000)]).reshape(-1, 5)
    assert (sizes == sizes[:, :1]).all() and set(sizes[:, 0]) == set(range(320, 641, 32))
