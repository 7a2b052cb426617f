"""Converts between transcripts and the network's class indices."""

from collections.abc import Iterable

from ml_collections import ConfigDict

from jaxtrain.recipes.speech.manifests import Text

_BLANK = ""
_START = "<s>"
_END = "</s>"


class Vocabulary:
    """The network's classes: the data's labels, optional start and end markers, and CTC's blank first or last."""

    def __init__(self, config: ConfigDict):
        self._has_characters = config.data.unit == "character"
        self._has_markers = config.model.start_and_end
        labels = list(config.data.vocabulary)
        if self._has_markers:
            labels += [_START, _END]
        self.labels = [_BLANK, *labels] if config.model.blank == "first" else [*labels, _BLANK]
        self.blank = self.labels.index(_BLANK)
        self._indices = {label: index for index, label in enumerate(self.labels)}

    def unknown_labels(self, text: Text) -> list[str]:
        return [label for label in text if label not in self._indices]

    def encode(self, text: Text) -> list[int]:
        labels = [_START, *text, _END] if self._has_markers else text
        return [self._indices[label] for label in labels]

    def decode(self, indices: Iterable[int]) -> Text:
        labels = [self.labels[index] for index in indices]
        if self._has_markers:
            labels = [label for label in labels if label not in (_START, _END)]
        return "".join(labels) if self._has_characters else labels
