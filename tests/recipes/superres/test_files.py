"""Reading, pairing and writing scans, and the commands that do it."""

import csv
import json

import nibabel
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.config.settings import settings_from
from jaxtrain.recipes.superres.data import Patches
from jaxtrain.recipes.superres.degrade import DegradeSettings, degrade_slices
from jaxtrain.recipes.superres.evaluate import ScanEvaluator
from jaxtrain.recipes.superres.pairs import PairSettings, list_pairs
from jaxtrain.recipes.superres.scans import ScanSettings, read_scan
from tests.support import read_rows

RNG = np.random.default_rng(0)
SEQUENCES = ("FLAIRarray", "T1array", "T2array")
VOLUME = RNG.random((3, 18, 5, 20), np.float32)


def config(**settings):
    return jaxtrain.load_config("superres:smoke", {f"data.{key}": value for key, value in settings.items()})


def scan_settings(**settings):
    return settings_from(ScanSettings, config(**settings).data)


def save_mat(path, volume):
    scipy.io.savemat(path, dict(zip(SEQUENCES, volume, strict=True)))


@pytest.fixture
def clinic(tmp_path):
    """Ten pairs, named like the original's."""
    (root := tmp_path / "clinic").mkdir()
    for number in range(10):
        sharp = np.random.default_rng(number).random(VOLUME.shape)
        save_mat(root / f"=SR_{number:03d}_V0_affine.mat", 0.8 * sharp)
        save_mat(root / f"=SR_{number:03d}_V1_affine.mat", sharp)
    return root


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_mat_and_npy_files_are_turned_cleaned_and_written_back(tmp_path, axis):
    stored, clean = VOLUME.copy(), VOLUME.copy()
    stored[0, 0, 0, :2], clean[0, 0, 0, :2] = (np.nan, -0.1), 0
    save_mat(tmp_path / "a.mat", stored)
    np.save(tmp_path / "a.npy", stored)
    for suffix in ("mat", "npy"):
        scan = read_scan(tmp_path / f"a.{suffix}", scan_settings(slice_axis=axis))
        np.testing.assert_equal(scan.slices[2], np.rot90(clean, 1, (1, 3)).take(2, 1 + axis).transpose(1, 2, 0))
        scan.write_like(tmp_path / f"b.{suffix}", scan.slices)
    np.testing.assert_equal(np.load(tmp_path / "b.npy"), clean)
    np.testing.assert_equal([scipy.io.loadmat(tmp_path / "b.mat")[name] for name in SEQUENCES], clean)


@given(st.permutations(range(3)), st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3), st.booleans())
def test_nifti_reads_alike_in_any_orientation_and_keeps_its_own(tmp_path_factory, order, signs, sequences):
    folder, data = tmp_path_factory.mktemp("nifti"), scan_settings(peak=0.0)
    values = (4000 * (np.moveaxis(VOLUME, 0, -1) if sequences else VOLUME[0])).astype(np.int16)
    upright = nibabel.Nifti1Image(values, nibabel.affines.from_matvec(np.diag([1, 5, 2]), [3, 4, 5]))
    upright.header["descrip"] = b"the clinic's"
    turned = upright.as_reoriented(np.transpose([order, signs]))
    for name, image in (("upright.nii", upright), ("turned.nii.gz", turned)):
        nibabel.save(image, folder / name)
    scan = read_scan(folder / "turned.nii.gz", data)
    np.testing.assert_equal(scan.slices, read_scan(folder / "upright.nii", data).slices)

    scan.write_like(folder / "out.nii.gz", scan.slices)
    written = nibabel.load(folder / "out.nii.gz")
    assert written.header == nibabel.load(folder / "turned.nii.gz").header
    np.testing.assert_allclose(written.get_fdata(), turned.get_fdata(), atol=0.1)


@pytest.mark.parametrize(("shape", "dtype"), [((5, 7, 3), np.uint8), ((5, 7), np.uint8), ((5, 7), np.uint16)])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_photograph_keeps_its_depth(tmp_path, shape, dtype, channels):
    pixels = RNG.integers(0, np.iinfo(dtype).max, shape, dtype)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    scan = read_scan(tmp_path / "a.png", scan_settings(channels=channels))
    scan.write_like(tmp_path / "b.png", scan.slices)
    np.testing.assert_equal(np.asarray(Image.open(tmp_path / "b.png")), pixels)


@pytest.mark.parametrize(("along", "axis"), [("slices", 0), ("rows", 1), ("columns", 2)])
def test_thick_slices_blur_one_axis_and_move_nothing(along, axis):
    point = np.zeros((25, 25, 25, 1), np.float32)
    point[12, 12, 12] = 1
    section = jaxtrain.load_config("superres", {"degrade.along": along, "degrade.noise": 0.0}).degrade
    spread = degrade_slices(point, settings_from(DegradeSettings, section), RNG)
    line = np.moveaxis(spread, axis, 0)[:, 12, 12, 0]
    assert line.sum() == pytest.approx(spread.sum()) and line.max() < 0.3
    np.testing.assert_allclose(line, line[::-1], atol=1e-4)


def test_splits_are_disjoint_and_patches_are_aligned(clinic):
    settings = config(root=str(clinic), channels=1, patches_per_scan=0, cached_gb=1e-4)
    splits = [list_pairs(settings.data, split) for split in ("train", "val", "test")]
    assert (list(map(len, splits)), len(set().union(*splits))) == ([8, 1, 1], 10)
    patches = Patches(settings, "train")
    examples = [patches.example(entry, np.random.default_rng(0)) for entry in range(len(patches))]
    assert len({x["target"].tobytes() for x in examples}) == len(patches) == 8 * 5 * 3
    np.testing.assert_allclose([x["input"] for x in examples], [0.8 * x["target"] for x in examples], atol=1e-6)


def test_packing_sharp_images_keeps_the_pairs_and_the_splits(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("a.png", "a.jpg", "a_1.png", *(f"{number}.png" for number in range(5, 12))):
        Image.fromarray(RNG.integers(0, 256, (12, 20, 3), np.uint8)).save(tmp_path / "photos" / name)
    flags = ["--mode=pack", "--config=superres:smoke", f"--config.data.root={tmp_path}/photos"]
    assert main([*flags, f"--output={tmp_path}/packed"]) == 0
    assert main([*flags, f"--output={tmp_path}/photos/packed"]) == 2
    assert main([*flags, f"--output={tmp_path}/packed"]) == 0
    both = [Patches(config(root=str(tmp_path / name), channels=3), "val") for name in ("photos", "packed")]
    np.testing.assert_equal(*([x.example(i, np.random.default_rng(i)) for i in range(len(x))] for x in both))


def test_a_run_on_pairs_is_tested_and_predicts_a_volume_like_its_input(clinic, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    settings = ["data.channels=1", "steps=4", "critic.repeats=2", "critic.label_smoothing=true", "loss.name=bce"]
    flags = [f"--config.{x}" for x in (f"data.root={clinic}", *settings)]
    assert main(["--config=superres:smoke,mlp,dense", f"--workdir={run}", *flags]) == 0
    last, [case] = read_rows(run)[-1], csv.DictReader((run / "test_results.csv").open())
    assert {"train/nmse", "train/critic/real", "train/critic/fake", "eval/critic/loss", "eval/ssim"} <= set(last)
    assert case["scan"].startswith("'=SR_") and float(case["psnr"]) == pytest.approx(last["test/psnr"])
    assert list(run.glob("pictures/test/scan0_*.jpg"))

    save_mat(tmp_path / SPOILT, VOLUME)
    for source, output in ((clinic, clinic), (tmp_path / SPOILT, clinic), (tmp_path / SPOILT, tmp_path)):
        assert main(["--mode=predict", f"--workdir={run}", f"--input={source}", f"--output={output}"]) == 2
    assert main(["--mode=predict", f"--workdir={run}", f"--input={clinic}", f"--output={out}"]) == 0
    assert sorted(path.name for path in out.glob("[!.]*")) == sorted(path.name for path in clinic.glob("*_V0_*"))
    scoring = ["--mode=score", f"--workdir={run}", "--config.data.split=test", f"--input={out}"]
    assert main([*scoring, f"--output={tmp_path}/scores.json"]) == 0
    assert json.loads((tmp_path / "scores.json").read_text())["psnr"] == pytest.approx(last["test/psnr"])
    assert (tmp_path / "scores_cases.csv").exists()

    affine = nibabel.affines.from_matvec([[0, -2, 0], [0, 0, 1], [-3, 0, 0]], [7, 8, 9])
    nibabel.save(nibabel.Nifti1Image(VOLUME[0], affine), tmp_path / "head.nii.gz")
    assert main(["--mode=predict", f"--workdir={run}", f"--input={tmp_path}/head.nii.gz", f"--output={out}"]) == 0
    written = nibabel.load(out / "head.nii.gz")
    assert written.shape == VOLUME[0].shape and (written.affine == affine).all()


def test_the_identity_trains_on_whole_slices_and_scores_its_baseline(clinic, tmp_path):
    flags = [f"--config.data.root={clinic}", "--config.epochs=1", "--config.batch_size=8"]
    assert main(["--config=superres:release,identity", f"--workdir={tmp_path}/run", *flags]) == 0
    data, last = (
        json.loads((tmp_path / "run/config.json").read_text())["config"]["data"],
        read_rows(tmp_path / "run")[-1],
    )
    assert (*data["size"], data["channels"], last["step"]) == (20, 18, 3, 5)
    assert (last["test/psnr"], last["test/nmse"]) == pytest.approx((last["test/input_psnr"], 0.2**2))


SPOILT = "=SR_003_V1_affine.mat"


@pytest.mark.parametrize(
    ("spoil", "messages"),
    [
        (lambda path: path.unlink(), ["=SR_003_V0_affine.mat must have a partner", SPOILT]),
        (lambda path: save_mat(path, VOLUME[:, 1:]), [SPOILT, "one grid"]),
        (lambda path: save_mat(path, 255 * VOLUME), [SPOILT, "data.peak"]),
        (lambda path: save_mat(path, VOLUME / 255), [SPOILT, "data.peak"]),
        (lambda path: save_mat(path, VOLUME + np.inf), [SPOILT, "inf"]),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), [SPOILT]),
        (lambda path: path.write_text("no scan"), ["Cannot read", SPOILT]),
        (lambda path: scipy.io.savemat(path, {"T1array": VOLUME[0]}), [SPOILT, "FLAIRarray"]),
        (lambda path: [x.unlink() for x in path.parent.glob("*00[2-9]*")], ["has 2 scans", "data.val_share"]),
        (lambda path: [np.save(x.with_suffix(".npy"), VOLUME) for x in list(path.parent.glob("*003*"))], ["one scan"]),
    ],
)
def test_bad_data_is_named_before_training(clinic, tmp_path, capsys, spoil, messages):
    spoil(clinic / SPOILT)
    assert main(["--config=superres:smoke", f"--workdir={tmp_path}/run", f"--config.data.root={clinic}"]) == 2
    error = capsys.readouterr().err
    assert [message for message in messages if message not in error] == []
    assert not (tmp_path / "run/config.json").exists()


def test_a_saved_prediction_is_scored_on_its_inputs_scale(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/a.npy", 3000 * VOLUME)
    settings = config(root=str(tmp_path / "data"), peak=0.0)
    [pair] = list_pairs(settings.data, "all")
    scan, _ = pair.read(PairSettings.from_config(settings))
    scan.write_like(tmp_path / "a.npy", scan.slices)
    scores = ScanEvaluator(settings, "all").score_folder(tmp_path).scores
    assert scores["psnr"] == pytest.approx(scores["input_psnr"])


def test_pickles_and_huge_or_misordered_arrays_are_refused(tmp_path):
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    np.save(tmp_path / "last.npy", np.moveaxis(VOLUME, 0, -1))
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.uint8, (1024, 1024, 257))
    for name, message in (("pickle", "Cannot read"), ("last", "sequences first"), ("huge", "the limit")):
        with pytest.raises(jaxtrain.UsageError, match=message):
            read_scan(tmp_path / f"{name}.npy", scan_settings())


def test_a_pair_shares_its_inputs_range(tmp_path):
    target = 1000 * VOLUME
    poor = target.copy()
    poor[0, 0, 0, 0] = 3000  # One hot voxel.
    for version, volume in enumerate((poor, target)):
        np.save(tmp_path / f"a_V{version}.npy", volume)
    settings = config(root=str(tmp_path), peak=0.0)
    scan, sharp = list_pairs(settings.data, "all")[0].read(PairSettings.from_config(settings))
    assert np.count_nonzero(scan.slices != sharp) == 1


@pytest.mark.parametrize("settings", [{"peak": 0.0}, {"peak": 3000.0, "floor": -1024.0}])
def test_negative_ct_values_are_kept_or_refused(tmp_path, settings):
    np.save(tmp_path / "ct.npy", hounsfield := 4000 * VOLUME - 1000)
    scan = read_scan(tmp_path / "ct.npy", scan_settings(**settings))
    scan.write_like(tmp_path / "back.npy", scan.slices)
    np.testing.assert_allclose(np.load(tmp_path / "back.npy"), hounsfield, atol=1e-3)
    with pytest.raises(jaxtrain.UsageError, match=r"below 0 would be lost.*data\.floor"):
        read_scan(tmp_path / "ct.npy", scan_settings(peak=3000.0))
    assert read_scan(tmp_path / "ct.npy", scan_settings(peak=3000.0, clip=True)).slices.min() == 0
