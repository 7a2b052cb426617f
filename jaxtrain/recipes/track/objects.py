"""The table of one frame's objects, which holds labels and predictions alike."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxtrain.recipes.track.geometry import transform_points, wrap_angles

# For each of COCO's joints, its counterpart in a flipped image. The nose comes first, then pairs of left and right.
FLIPPED_JOINTS = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]


class Objects(dict[str, np.ndarray]):
    """A table of named columns with one row for each object. Unknown values are NaN.

    Only `box` and `label` are always present.

    box          x1, y1, x2, y2
    label        the index of the class, or -1 for a region in which every class is ignored
    id           the id of the track
    ignored      whether it counts as neither a target nor background
    crowd        whether it is an ignored region of several objects
    score        the detection's confidence
    pose_score   the confidence of the pose
    point        the point that the tracker follows
    tracking     the offset from `point` to the object's position in the previous frame
    joints       (17, 3) as x, y and COCO's visibility
    centre       the projection of the 3D box's centre into the image
    depth        the distance of that centre along z, in metres
    size         the 3D box's height, width and length in metres
    alpha        the observation angle
    location     the centre of the 3D box's bottom face, in the camera's coordinates
    yaw          the 3D box's rotation about y
    velocity     x, y, z in metres per second
    attribute    the id of a label's nuScenes attribute, or 0 for none
    attributes   a prediction's logits for the eight nuScenes attributes
    """

    @classmethod
    def from_labels(
        cls, boxes: Any = (), labels: Any = 0, ids: Any = None, ignored: Any = False, crowd: Any = False, **columns: Any
    ) -> Self:
        """Builds a table from lists. A single label or flag applies to all rows, and ids count from 0 by default."""
        boxes = np.array(boxes, float).reshape(-1, 4)
        count = len(boxes)
        return cls(
            {name: np.array(column, float) for name, column in columns.items()},
            box=boxes,
            label=np.full(count, labels, int),
            id=np.arange(count) if ids is None else np.full(count, ids, int),
            ignored=np.full(count, ignored, bool),
            crowd=np.full(count, crowd, bool),
        )

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Joins the tables' rows, keeping the columns of the first."""
        return cls({name: np.concatenate([table[name] for table in tables]) for name in tables[0]})

    @classmethod
    def from_json(cls, columns: dict[str, Any]) -> Self:
        return cls({name: np.array(values, dtype).reshape(shape) for name, (values, dtype, shape) in columns.items()})

    def to_json(self) -> dict[str, Any]:
        return {name: (column.tolist(), column.dtype.str, column.shape) for name, column in self.items()}

    @property
    def count(self) -> int:
        return len(self["box"])

    @property
    def box_centres(self) -> np.ndarray:
        return (self["box"][:, :2] + self["box"][:, 2:]) / 2

    @property
    def box_sizes(self) -> np.ndarray:
        """The boxes' widths and heights, (N, 2)."""
        return self["box"][:, 2:] - self["box"][:, :2]

    def row(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.items()}

    def select(self, rows: Any) -> Self:
        """Returns the rows that a mask, a slice or a list of indices picks."""
        return type(self)({name: column[rows] for name, column in self.items()})

    def with_columns(self, **columns: np.ndarray) -> Self:
        """Returns a copy with those columns added or replaced."""
        return type(self)(self, **columns)

    def transform(self, matrix: np.ndarray) -> Self:
        """Returns the objects under an affine transform (2, 3) of their image. A box becomes its corners' hull."""
        corners = transform_points(self["box"][:, [[0, 1], [2, 1], [0, 3], [2, 3]]], matrix)
        objects = self.with_columns(box=np.hstack([corners.min(1), corners.max(1)]))
        for name in self.keys() & {"point", "centre", "joints"}:
            points, visibility = self[name][..., :2], self[name][..., 2:]
            objects[name] = np.concatenate([transform_points(points, matrix), visibility], -1)
        if "tracking" in self:
            objects["tracking"] = self["tracking"] @ matrix[:, :2].T
        return objects

    def clip_boxes(self, image_size: Sequence[int]) -> Self:
        """Returns the objects with boxes that end at the last pixel of an image of that height and width."""
        last_pixel = np.tile(image_size[::-1], 2) - 1
        return self.with_columns(box=self["box"].clip(0, last_pixel).astype(np.float32))

    def visible_in(self, image_size: Sequence[int]) -> Self:
        """Returns the objects that reach into the image, with `box` clipped and the whole box as `amodal`."""
        objects = self.with_columns(amodal=self["box"]).clip_boxes(image_size)
        return objects.select((objects.box_sizes > 0).all(1))

    def flip(self, width: int) -> Self:
        """Returns the labels of the horizontally flipped image. `location` and `yaw` are left as they are."""
        objects = self.transform(np.array([[-1, 0, width - 1], [0, 1, 0]]))
        if "joints" in objects:
            objects["joints"] = objects["joints"][:, FLIPPED_JOINTS]
        if "alpha" in objects:
            objects["alpha"] = wrap_angles(np.pi - objects["alpha"])
        if "velocity" in objects:
            objects["velocity"] = objects["velocity"] * [-1, 1, 1]
        return objects
