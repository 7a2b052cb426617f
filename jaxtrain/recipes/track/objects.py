"""The objects of one frame, labelled or found."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxtrain.recipes.track.geometry import moved, wrapped

MIRRORED_JOINTS = [0, *(joint + step for joint in range(1, 17, 2) for step in (1, 0))]


class Objects(dict[str, np.ndarray]):
    """A table with one row for each object. Only `box` and `label` are always there; an unknown value is NaN.

    box          x1, y1, x2, y2
    label        a place in the list of classes; -1 for a region in which every class is ignored
    id           of its track
    ignored      neither a target nor background; `crowd` marks those that are not one object either
    score        and `pose_score`
    point        what the tracker follows; `tracking` leads from it to where it was in the previous frame
    joints       (17, 3) as x, y and COCO's visibility
    centre       where the middle of its cuboid appears, `depth` metres away
    size         height, width and length in metres
    alpha        the observation angle
    location     the middle of the cuboid's bottom, which is turned by `yaw`
    velocity     x, y, z in metres a second
    attribute    nuScenes' id, or 0; found objects have their eight `attributes` as logits
    """

    @classmethod
    def labelled(cls, boxes: Any = (), labels: Any = 0, ids: Any = None, ignored: Any = False, **more: Any) -> Self:
        """A single value stands for all rows."""
        boxes = np.array(boxes, float).reshape(-1, 4)
        table = cls({name: np.array(column, float) for name, column in more.items()}, box=boxes)
        whole = {"label": labels, "id": np.arange(len(boxes)) if ids is None else ids}
        table.update({name: np.full(len(boxes), column, int) for name, column in whole.items()})
        flags = {"ignored": ignored, "crowd": more.get("crowd", False)}
        table.update({name: np.full(len(boxes), column, bool) for name, column in flags.items()})
        return table

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    @classmethod
    def from_json(cls, columns: dict[str, Any]) -> Self:
        return cls({name: np.array(values, dtype).reshape(shape) for name, (values, dtype, shape) in columns.items()})

    def as_json(self) -> dict[str, Any]:
        return {name: (column.tolist(), column.dtype.str, column.shape) for name, column in self.items()}

    @property
    def count(self) -> int:
        return len(self["box"])

    @property
    def middles(self) -> np.ndarray:
        return (self["box"][:, :2] + self["box"][:, 2:]) / 2

    @property
    def sides(self) -> np.ndarray:
        """Widths and heights."""
        return self["box"][:, 2:] - self["box"][:, :2]

    def only(self, which: Any) -> Self:
        return type(self)({name: column[which] for name, column in self.items()})

    def having(self, **columns: np.ndarray) -> Self:
        return type(self)(self, **columns)

    def mapped(self, matrix: np.ndarray) -> Self:
        """In another image, which an affine map (2, 3) leads to."""
        corners = moved(self["box"][:, [[0, 1], [2, 1], [0, 3], [2, 3]]], matrix)
        table = self.having(box=np.hstack([corners.min(1), corners.max(1)]))
        for name in self.keys() & {"point", "centre", "joints"}:
            table[name] = np.concatenate([moved(self[name][..., :2], matrix), self[name][..., 2:]], -1)
        return table.having(tracking=self["tracking"] @ matrix[:, :2].T) if "tracking" in self else table

    def clipped(self, size: Sequence[int]) -> Self:
        """Their boxes end at the last pixel of an image of that height and width."""
        return self.having(box=self["box"].clip(0, np.tile(size[::-1], 2) - 1).astype(np.float32))

    def mirrored(self, width: int) -> Self:
        """Of labelled objects."""
        changes = {"joints": lambda x: x[:, MIRRORED_JOINTS], "alpha": lambda x: wrapped(np.pi - x)}
        changes |= {"velocity": lambda x: x * [-1, 1, 1]}
        table = self.mapped(np.array([[-1, 0, width - 1], [0, 1, 0]]))
        return table.having(**{name: change(table[name]) for name, change in changes.items() if name in table})
