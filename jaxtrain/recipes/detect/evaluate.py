"""Scoring a detector, or saved detections, on the held-out split."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from statistics import mode

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.boxes.listing import list_split, overlaps_training_split, with_class_indices
from jaxtrain.data.boxes.precision import pycocotools
from jaxtrain.engine.parallel.spread import spread_shares
from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import NothingToScore
from jaxtrain.recipes.detect import metrics
from jaxtrain.recipes.detect.inference import Detections, Detector
from jaxtrain.recipes.detect.pictures import MAX_PICTURES, draw_contact_sheet
from jaxtrain.recipes.detect.results import read_results
from jaxtrain.trees import Variables


class Evaluator:
    """Computes average precision on `data.split`."""

    def __init__(self, config: ConfigDict):
        self._config = config
        self._detector = Detector(config)
        data = config.data
        records = with_class_indices(list_split(data, data.split), data)
        if all(box.ignored for record in records for box in record.boxes):
            raise NothingToScore(f"The split {data.split!r} of {data.root} has no boxes.")
        self._records = [record.with_size() for record in records]
        self._on_training_data = data.trained_on and overlaps_training_split(data, records)
        pycocotools("coco")  # Importing it now reports a missing extra before training starts.

    def __call__(self, variables: Variables) -> Evaluation:
        def detect(variables: Variables, indices: Sequence[int]) -> Iterator[tuple[int, list]]:
            images = ((index, self._records[index].read()) for index in indices)
            return ((index, detected.to_rows()) for index, detected in self._detector(variables, images))

        detections = [Detections.from_rows(rows) for rows in spread_shares(detect, variables, len(self._records))]

        evaluation = self._evaluate(detections)
        first_images = [record.read() for record in self._records[:MAX_PICTURES]]
        evaluation.pictures["detections"] = draw_contact_sheet(self._config, first_images, detections)
        return evaluation

    def score_file(self, path: Path) -> Evaluation:
        """Scores a file in COCO's results format, or the folder that `predict` wrote."""
        return self._evaluate(read_results(self._config.data, path, self._records))

    def _evaluate(self, detections: Sequence[Detections]) -> Evaluation:
        data = self._config.data
        scores, class_aps = self._scores(detections)
        cases = [
            {"class": name, "id": class_id, "AP": ap}
            for name, class_id, ap in zip(data.classes, data.class_ids, class_aps, strict=True)
            if ap is not None
        ]
        return Evaluation(
            scores,
            self._baseline,
            baseline_method="predicting the most common class at its mean position",
            on_training_data=self._on_training_data,
            cases=cases,
            badness=lambda case: -case["AP"],
        )

    def _scores(self, detections: Sequence[Detections]) -> tuple[dict[str, float], list]:
        """Returns the scores by name, and each class's AP or None."""
        scores, class_aps = metrics.coco_scores(self._records, detections, len(self._config.data.classes))
        if self._config.test.metric == metrics.VOC_METRIC:
            scores[metrics.VOC_METRIC] = metrics.voc_average_precision(self._records, detections)
        return scores, class_aps

    @cached_property
    def _baseline(self) -> float:
        """The score of detecting the commonest class in every image, at the mean of that class's boxes."""
        label = mode(box.category for record in self._records for box in record.boxes)
        relative_boxes = []
        for record in self._records:
            has_label = [box.category == label for box in record.boxes]
            relative_boxes.append((record.corners() / record.extent)[has_label])
        mean_box = np.concatenate(relative_boxes).mean(0)
        guesses = [Detections.from_rows([[*(mean_box * record.extent), 1, label]]) for record in self._records]
        scores, _ = self._scores(guesses)
        return scores[self._config.test.metric]
