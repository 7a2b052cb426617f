"""An encoder's tokenizer and architecture, which a run keeps in its config so that it stands without them."""

import base64
import json
import zlib
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.data.text import read_json, read_text
from jaxtrain.errors import UsageError, import_extra
from jaxtrain.nn.backbones.bert import Architecture, bert_name
from jaxtrain.recipes.reader.corpus import Corpus
from jaxtrain.trees import Tensors, Variables, leaves_under
from jaxtrain.weights.files import from_hub, read_tensors
from jaxtrain.weights.torch_layout import from_torch

_SPECIAL, _MOST_WORDS, _COUNTED_QUESTIONS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"], 30_000, 10_000
_ADVICE = "Pass a hub name, or a folder with config.json, tokenizer.json and model.safetensors."


def _library() -> Any:
    return import_extra("tokenizers", "reader", "The reader")


def _file(source: str, *names: str) -> Path:
    """The first of them that the model has."""
    if not (folder := Path(source).expanduser()).is_dir():
        return from_hub(source, names, "model.pretrained", _ADVICE)
    if not (found := next((folder / name for name in names if (folder / name).is_file()), None)):
        raise UsageError(f"model.pretrained={source} has no {names[0]}. {_ADVICE}")
    return found


def _of_words(corpus: Corpus) -> Any:
    """For an encoder that starts from nothing: the data's commonest words."""
    library, counts = _library(), Counter[str]()
    splitter = library.pre_tokenizers.BertPreTokenizer()
    for question in corpus.questions[:_COUNTED_QUESTIONS]:
        for text in (question.text, *(x for id in question.passage_ids(1, True) for x in corpus.passage(id)[1:])):
            counts.update(word for word, _ in splitter.pre_tokenize_str(text.lower()))
    words = [*_SPECIAL, *(word for word, _ in counts.most_common(_MOST_WORDS))]
    tokenizer = library.Tokenizer(library.models.WordLevel({word: id for id, word in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = library.normalizers.Lowercase(), splitter
    tokenizer.post_processor = library.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def packed_tokenizer(source: str, training_data: Any) -> str:
    text = read_text(_file(source, "tokenizer.json")) if source else _of_words(training_data()).to_str()
    return base64.b64encode(zlib.compress(text.encode())).decode()


@lru_cache(2)
def unpacked_tokenizer(packed: str) -> Any:
    """It neither cuts nor pads, and reads a special token's spelling as plain text."""
    library = _library()
    try:
        tokenizer = library.Tokenizer.from_str(zlib.decompress(base64.b64decode(packed)).decode())
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"Cannot read the model's tokenizer.json: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def described_architecture(model: ConfigDict, tokenizer: Any) -> str:
    if not model.pretrained:
        words, (heads, layers, width) = (
            unpacked_tokenizer(tokenizer()).get_vocab_size(),
            (model.fresh[x] for x in ("heads", "layers", "width")),
        )
        return json.dumps(Architecture(words, layers, width, heads, 4 * width, width)._asdict())
    file = _file(model.pretrained, "config.json")
    try:
        return json.dumps(Architecture.from_hub_config(read_json(file))._asdict())
    except (KeyError, AttributeError, UsageError) as error:
        raise UsageError(f"{file} is not of an encoder like BERT: {error}") from error


def architecture(model: ConfigDict) -> Architecture:
    shape = Architecture(**json.loads(model.architecture))
    return shape if model.dropout else shape._replace(dropout=0, attention_dropout=0)


def pretrained_encoder(source: str, shapes: Variables) -> Variables:
    if not source:
        return {}
    file = _file(source, "model.safetensors", "pytorch_model.bin")
    tensors = {f"transformer.{bert_name(name)}": x for name, x in read_tensors(file).items()}
    return from_torch(leaves_under(shapes, "params.transformer"), tensors, str(file))


def adapted(tensors: Tensors) -> Tensors:
    """The original's checkpoints hold the encoder under its family's names, with parts that have no use."""
    inner = {name: name.removeprefix("transformer.") for name in tensors}
    names = {name: name if name == own else f"transformer.{bert_name(own)}" for name, own in inner.items()}
    return {new: tensors[old] for old, new in names.items() if not (".pooler." in new or new.endswith("_ids"))}
