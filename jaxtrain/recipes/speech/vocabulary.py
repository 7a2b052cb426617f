"""Between transcripts and the network's classes."""

from collections.abc import Iterable

from ml_collections import ConfigDict

from jaxtrain.recipes.speech.corpus import Text

_START, _END = "<s>", "</s>"


class Vocabulary:
    """The labels, perhaps a start and an end, and the blank before or after them."""

    def __init__(self, config: ConfigDict):
        self._spelled, self._marked = config.data.unit == "character", config.model.start_and_end
        labels = [*config.data.vocabulary, *([_START, _END] if self._marked else [])]
        self.labels = ["", *labels] if config.model.blank == "first" else [*labels, ""]
        self.blank, self._ids = self.labels.index(""), {label: id for id, label in enumerate(self.labels)}

    def unknown(self, text: Text) -> list[str]:
        return [label for label in text if label not in self._ids]

    def encode(self, text: Text) -> list[int]:
        return [self._ids[label] for label in ([_START, *text, _END] if self._marked else text)]

    def decode(self, ids: Iterable[int]) -> Text:
        labels = [self.labels[id] for id in ids if not (self._marked and self.labels[id] in (_START, _END))]
        return "".join(labels) if self._spelled else labels
