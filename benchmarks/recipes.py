"""Times the training step of any config, in the command line's own loop.

python benchmarks/recipes.py classify invert invert:reconstruct
"""

from absl import app, flags
from measuring import time_step

SETTINGS = flags.DEFINE_multi_string("set", [], "KEY=VALUE for every config.")


def main(arguments: list[str]) -> None:
    overrides = {"steps": "45", "log_every": "5", "steps_per_epoch": "1e9"}
    overrides |= dict(setting.split("=", 1) for setting in SETTINGS.value)
    for spec in arguments[1:]:
        print(f"{spec}: {time_step(spec, overrides)}")


if __name__ == "__main__":
    app.run(main)
