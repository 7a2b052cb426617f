"""`--mode=eval` and `--mode=predict` as Python calls."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain import modes
from jaxtrain.engine.build import given_task
from jaxtrain.engine.initialize import choose_model
from jaxtrain.engine.task import Evaluation, PromptFlags, Task
from jaxtrain.storage.outputs import Output
from jaxtrain.weights.selection import Weights


def evaluate(
    weights: str | Path | Weights = "",
    config: str | ConfigDict = "",
    overrides: Mapping[str, Any] | None = None,
    *,
    task: Task | Callable[[ConfigDict], Task] | None = None,
    allow_code: bool = False,
) -> Evaluation:
    """Scores a model on `data.split`.

    Args:
      weights: a run folder, a checkpoint folder or a weights file. Without any, the config's published weights.
      config: a config, or its name with presets. A run folder has its own.
      overrides: settings by dotted key, such as `{"data.root": "OTHER"}`.
      task: the task or its function, if it was given to `train` too.
      allow_code: whether to run code that the run's config names and that you have not used before.

    Example:
      >>> import tempfile, jaxtrain
      >>> with tempfile.TemporaryDirectory() as workdir:
      ...     _ = jaxtrain.train(jaxtrain.load_config("examples/new_task.py", {"steps": 3}), workdir)
      ...     list(jaxtrain.evaluate(workdir).scores)
      ['error']
    """
    settings, source = choose_model(weights, config, overrides or {}, allow_code)
    with given_task(settings, task) as settings:
        return modes.score_weights(settings, source)[0]


def predict(
    weights: str | Path | Weights = "",
    config: str | ConfigDict = "",
    overrides: Mapping[str, Any] | None = None,
    *,
    output: str | Path,
    input: str | Path | None = None,
    mask: str | Path | None = None,
    boxes: Sequence[Sequence[float]] = (),
    points: Sequence[Sequence[float]] = (),
    prompts: str | Path | None = None,
    overwrite: bool = False,
    task: Task | Callable[[ConfigDict], Task] | None = None,
    allow_code: bool = False,
) -> Path:
    """Writes a model's predictions for `input`, or for `data.split`, into the folder `output`, and returns that.

    The model is chosen as in `evaluate`. The other arguments are the command's flags: each of `boxes` is
    (x0, y0, x1, y1) and each of `points` (x, y), in the first frame.
    """
    settings, source = choose_model(weights, config, overrides or {}, allow_code)
    input_path, mask_path, prompt_file = (Path(path).expanduser() if path else None for path in (input, mask, prompts))
    box_flags, point_flags = ([",".join(map(str, row)) for row in rows] for rows in (boxes, points))
    read = [mask_path, prompt_file, source.path if source else None, *modes.paths_named_in(settings)]
    destination = Output("predict", Path(output).expanduser(), list(filter(None, read)), input_path, overwrite)
    with given_task(settings, task) as settings:
        flags = PromptFlags(box_flags, point_flags, file=prompt_file)
        modes.predict(settings, source, destination, input_path, mask_path, flags)
    return destination.path
