"""What training has gained over the weights that a run started from."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from jaxtrain.data.tables import read_records
from jaxtrain.reports.charts import Rows
from jaxtrain.storage.run_folder import RunFolder


class Gain(NamedTuple):
    name: str
    before: float
    after: float
    improvement: float  # It is above 0 if the score got better, whichever way that is.


def initial_score(rows: Rows, summary: dict[str, Any]) -> float | None:
    """Returns the score of step 0, if there is one and it can be compared with the latest."""
    if not (summary and rows and rows[0]["step"] == 0) or summary.get("ranked_after"):
        return None
    return rows[0].get(f"eval/{summary['metric']}")


def gains_by_case(folder: RunFolder, summary: dict[str, Any]) -> list[Gain]:
    """Compares the latest evaluation's cases with those of step 0. Those that lost most come first."""
    before, after = (_scores_by_case(folder, step, summary["metric"]) for step in (0, summary["step"]))
    sign = 1 if summary["higher_is_better"] else -1
    gains = [
        Gain(name, before[name], after[name], sign * (after[name] - before[name])) for name in after if name in before
    ]
    return sorted(gains, key=lambda gain: gain.improvement)


def _scores_by_case(folder: RunFolder, step: int, metric: str) -> dict[str, float]:
    """A case is named by its first column. One without a score under the metric's name is left out."""
    scores = {}
    for case in read_records(folder.cases_file(step)) if folder.cases_file(step).exists() else ():
        with suppress(KeyError, ValueError):
            if math.isfinite(score := float(case[metric])):
                scores[next(iter(case.values()))] = score
    return scores
