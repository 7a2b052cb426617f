from dataclasses import dataclass

import jaxtrain
from jaxtrain.config.settings import settings_from


@dataclass(frozen=True)
class Cycle:
    momentum: tuple[float, ...]


@dataclass(frozen=True)
class Schedule:
    name: str
    onecycle: Cycle
    steps: int


def test_a_section_becomes_a_hashable_dataclass():
    settings = settings_from(Schedule, jaxtrain.base_config().schedule, steps=7)
    assert {settings} == {Schedule("cosine", Cycle((0.85, 0.95)), 7)}
