"""Reads volumes from `.npy`, `.mat` and NIfTI files, each with a writer that saves another volume in the same form."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from jaxtrain.data.images import PICTURE_SUFFIXES
from jaxtrain.errors import UsageError, import_extra

_MAT_SEQUENCES = ("FLAIRarray", "T1array", "T2array")
_MAX_SEQUENCES = 8
_MAX_VALUES = 2**28

Writer = Callable[[Path, np.ndarray], None]


def read_volume(path: Path) -> tuple[np.ndarray, Writer]:
    """Returns a volume as float32 (C, X, Y, Z), with one channel for each MRI sequence, and its writer."""
    read = next((reader for suffix, reader in _READERS.items() if path.name.lower().endswith(suffix)), None)
    if read is None:
        raise UsageError(f"{path} is none of {', '.join(SCAN_SUFFIXES)}.")
    try:
        volume, write = read(path)
        return volume.astype(np.float32, casting="same_kind"), write
    except (OSError, EOFError, ValueError, TypeError, IndexError, zlib.error, scipy.io.matlab.MatReadError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


def _check_shape(path: Path, shape: tuple[int, ...], sequence_axis: int) -> None:
    """Refuses a shape that is no volume's, or that is too large. Readers call this before they load any values."""
    has_too_many_sequences = len(shape) == 4 and shape[sequence_axis] > _MAX_SEQUENCES
    if len(shape) not in (3, 4) or 0 in shape or has_too_many_sequences:
        where = "first" if sequence_axis == 0 else "last"
        raise UsageError(f"{path} has the shape {shape}, not three axes and up to {_MAX_SEQUENCES} sequences {where}.")
    if math.prod(shape) > _MAX_VALUES:
        raise UsageError(f"{path} has the shape {shape}; the limit is {_MAX_VALUES:,} values. Cut it into parts.")


def _read_npy(path: Path) -> tuple[np.ndarray, Writer]:
    stored = np.lib.format.open_memmap(path, "r")  # A memory map reads only the header, and never unpickles.
    shape = stored.shape
    _check_shape(path, shape, sequence_axis=0)

    def write(output: Path, volume: np.ndarray) -> None:
        with output.open("wb") as file:
            np.save(file, volume.reshape(shape))

    return np.asarray(stored).reshape(-1, *shape[-3:]), write


def _read_mat(path: Path) -> tuple[np.ndarray, Writer]:
    major_version, _ = scipy.io.matlab.matfile_version(path)
    if major_version > 1:
        raise UsageError(f"{path} is in MATLAB's -v7.3 format. Save it with -v7.")
    shapes = {name: shape for name, shape, _ in scipy.io.whosmat(path)}
    shape = shapes.get(_MAT_SEQUENCES[0])
    if shape is None or any(shapes.get(name) != shape for name in _MAT_SEQUENCES):
        raise UsageError(f"{path} must hold {', '.join(_MAT_SEQUENCES)} in one shape, not {shapes}.")
    _check_shape(path, (len(_MAT_SEQUENCES), *shape), sequence_axis=0)
    arrays = scipy.io.loadmat(path, variable_names=_MAT_SEQUENCES)

    def write(output: Path, volume: np.ndarray) -> None:
        scipy.io.savemat(output, dict(zip(_MAT_SEQUENCES, volume, strict=True)), appendmat=False, do_compression=True)

    return np.stack([np.atleast_3d(arrays[name]) for name in _MAT_SEQUENCES]), write


def _read_nifti(path: Path) -> tuple[np.ndarray, Writer]:
    """Reorients the volume to RAS, so that the file's axis order does not matter. The writer restores that order."""
    nibabel: Any = import_extra("nibabel", "superres", f"Reading {path}")
    try:
        image = nibabel.load(path, mmap=False)
    except (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError) as error:
        raise ValueError(error) from error
    _check_shape(path, image.shape, sequence_axis=-1)
    to_ras = nibabel.io_orientation(image.affine)
    from_ras = nibabel.orientations.ornt_transform(nibabel.orientations.axcodes2ornt("RAS"), to_ras)

    def write(output: Path, volume: np.ndarray) -> None:
        values = nibabel.apply_orientation(np.moveaxis(volume, 0, -1), from_ras).reshape(image.shape)
        nibabel.save(type(image)(values, image.affine, image.header), output)

    values = image.get_fdata("unchanged", np.float32).reshape(*image.shape[:3], -1)
    return np.moveaxis(nibabel.apply_orientation(values, to_ras), -1, 0), write


_READERS = {".npy": _read_npy, ".mat": _read_mat, ".nii": _read_nifti, ".nii.gz": _read_nifti}
SCAN_SUFFIXES = (*_READERS, *PICTURE_SUFFIXES)
