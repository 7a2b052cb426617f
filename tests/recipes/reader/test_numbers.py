"""Scores, losses and encoders beside PyTorch's, and matching answers."""

from collections import Counter
from fractions import Fraction
from functools import partial
from itertools import combinations_with_replacement

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.engine.build import unresolved_task
from jaxtrain.nn.attention import EXCLUDED
from jaxtrain.nn.backbones.bert import Bert
from jaxtrain.recipes.reader import losses, pretrained, spans
from jaxtrain.recipes.reader.encoding import RowEncoder, RowShape, row_arrays, truncate_to_fit
from jaxtrain.recipes.reader.metrics import answer_scores
from jaxtrain.recipes.reader.model import Scores, score_passages
from jaxtrain.recipes.reader.questions import Corpus, Passage, Question
from jaxtrain.trees import named_leaves, with_leaves
from tests.support import ROOT, reference

pytestmark = pytest.mark.slow

HIDDEN = reference("reader/hidden.npz")
close = partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-6)
MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"]
MODELS += ["FacebookAI/roberta-base", "google-bert/bert-base-uncased"]


class Heads(nn.Module):
    __call__ = nn.compact(lambda self, hidden, lengths: score_passages(self, hidden, lengths))


def case(name):
    return {
        key.removeprefix(f"{name}/"): x for key, x in reference("reader/losses.npz").items() if key.startswith(name)
    }


@jax.jit
def losses_and_gradients(scores, found, counts):
    def of(scores):
        summary = jax.tree.map(lambda x: x[None], losses.summarise_passages(scores, found, counts))
        return {name: x[0] for name, x in losses.span_losses(summary).items()}

    return of(scores), jax.jacrev(of)(scores)


def listed(mask):
    each = [np.argwhere(own) for own in mask]
    return np.array([np.pad(x, ((0, 6 - len(x)), (0, 0))) for x in each]), np.array([len(x) for x in each])


@pytest.mark.parametrize("name", ["multi", "single"])
def test_scores_losses_and_gradients_with_a_passage_of_padding(name):
    values = case(name)
    params = {"startEndProjection.kernel": np.stack([values["w_start"], values["w_end"]], 1)}
    params["selectedProjection.kernel"] = values["w_select"][:, None]
    params["jointStartProjection"] = {"kernel": values["w_joint"], "bias": values["b_joint"]}
    hidden, lengths = (
        values["hidden"][[*range(len(values["hidden"])), 0], :7],
        np.append(values["passage_mask"].sum(1), 0),
    )
    scores = jax.jit(Heads().apply)({"params": params}, hidden, lengths)
    for score, x in scores._asdict().items():
        close(np.where(x == EXCLUDED, -np.inf, x)[:-1], values[score], err_msg=score)
    found, counts = listed(np.pad(values["answer_mask"], ((0, 1), (0, 0), (0, 0))))
    sums = (
        scores.span_sums()[:-1]
        - np.logaddexp.reduce(losses.summarise_passages(scores, found, counts).log_normalisers).sum()
    )
    close(np.where(sums < EXCLUDED / 2, -np.inf, sums), values["log_span_prob"], atol=2e-5)
    assert list(np.unravel_index(sums.argmax(), sums.shape)) == values["best_span"].tolist()

    ours, gradients = losses_and_gradients(scores, found, counts)
    assert len(ours) == 5
    for loss, value in ours.items():
        close(value, values[f"loss/{loss}"], err_msg=loss)
        for score, x in gradients[loss]._asdict().items():
            close(x[:-1], values[f"grad/{loss}/{score}"], err_msg=f"{loss} {score}")
            assert not x[-1].any()


def test_large_scores_keep_the_losses_finite():
    values = case("multi")
    scores = Scores(*(np.maximum(1000 * values[name], EXCLUDED) for name in Scores._fields))
    assert all(
        np.isfinite(x).all() for x in jax.tree.leaves(losses_and_gradients(scores, *listed(values["answer_mask"])))
    )


def test_the_chance_of_hard_em_rises_to_its_ceiling():
    config = jaxtrain.load_config("reader", {"loss.hard_em_steps": 100, "loss.hard_em_chance": 0.8})
    close(losses.LossSettings.from_config(config).hard_em_chance_at(np.array([0, 50, 500])), [0, 0.5, 0.8])
    assert losses.LossSettings.from_config(jaxtrain.load_config("reader")).hard_em_chance_at(500) == 0


def hidden_states(source, shape, ids, types, length):
    inputs = ids[None], types[None], np.array([length])
    shapes = {"params": {"transformer": jax.eval_shape(Bert(shape).init, jax.random.key(0), *inputs)["params"]}}
    params = with_leaves(shapes, named_leaves(pretrained.load_pretrained_encoder(source, shapes)))["params"][
        "transformer"
    ]
    return jax.jit(Bert(shape).apply)({"params": params}, *inputs)[0, :length]


@pytest.mark.parametrize("source", MODELS)
def test_hub_encoders_give_pytorchs_tokens_and_hidden_states_whatever_the_padding(source):
    task = unresolved_task(config := jaxtrain.load_config("reader", {"model.pretrained": source}))
    try:
        config.update_from_flattened_dict({key: find() for key, find in task.from_data.items()})
    except jaxtrain.UsageError as error:
        if "from the Hugging Face hub" not in str(error):
            raise
        pytest.skip(f"needs {source} from the Hugging Face hub")
    passage = Passage(7, "Cafés", "Zoë's café opened in 1999, near the harbour.")
    question, name = Question("", "", "When did it open?", ["1999", "Zoë's café"], None, [7]), source.split("/")[1]
    [row] = RowEncoder(config).encode_question(Corpus([], lambda id: passage, ""), question, training=False)
    assert row.ids == HIDDEN[f"{name}/ids"].tolist()
    assert [row.span_text(*span) for span in row.spans] == ["Zoë's café", "1999"]
    arrays = row_arrays(row, RowShape(48, 2))
    hidden = hidden_states(
        source, pretrained.parse_architecture(config.model.architecture), arrays["ids"], arrays["types"], len(row.ids)
    )
    close(hidden[:, ::8], HIDDEN[f"{name}/hidden"], atol=1e-3)


def test_electra_from_a_folder_projects_its_narrow_embeddings():
    model = jaxtrain.load_config("reader", {"model.pretrained": str(ROOT / "tests/reference/reader/electra")}).model
    model.architecture = pretrained.describe_architecture(model, None)
    hidden = hidden_states(
        model.pretrained, pretrained.parse_architecture(model.architecture), np.arange(8), np.arange(8) // 4, 6
    )
    close(hidden, HIDDEN["electra/hidden"])


tokens = st.lists(st.integers(0, 4), max_size=12)


@given(tokens, tokens.filter(bool))
def test_the_nearest_span_is_the_best_of_all(passage, answer):
    def rank(start, end):
        shared = (Counter(passage[start : end + 1]) & Counter(answer)).total()
        return Fraction(-2 * shared, end - start + 1 + len(answer)), end - start + 1, (start, end)

    best = min((rank(*span) for span in combinations_with_replacement(range(len(passage)), 2)), default=[0])
    assert spans.best_soft_match(passage, answer) == (best if best[0] else None)


@pytest.mark.parametrize(
    ("answers", "gold", "expected"),
    [
        ([[1, 2]], None, [[(0, 1), (3, 4)], []]),
        ([[1, 2]], 1, [[(0, 1), (3, 4)], [(1, 1)]]),
        ([[3, 9], [5, 2, 9]], None, [[], [(0, 1)]]),
        ([[3, 9], [1, 9]], 0, [[(0, 0), (2, 2)], []]),
        ([[9]], 0, [[], []]),
    ],
)
def test_answers_fall_back_to_the_best_f1(answers, gold, expected):
    assert spans.answer_spans([[1, 2, 3, 1, 2], [5, 2]], answers, gold) == expected


@pytest.mark.parametrize(("lengths", "kept"), [([5, 20, 2], [4, 6, 2]), ([9, 3, 2], [7, 3, 2]), ([9, 9, 9], [4, 4, 4])])
def test_the_title_is_cut_before_the_passage_and_the_question(lengths, kept):
    assert [len(part) for part in truncate_to_fit([[0] * n for n in lengths], 12)] == kept


def test_the_normalisations_differ_in_how_accents_are_encoded():
    scores = [answer_scores("The Cafe\u0301!", ["tea", "café"], name) for name in ("squad", "r2d2")]
    assert scores == [{"exact_match": 0, "F1": 0}, {"exact_match": 1, "F1": 1}]
    assert answer_scores("cafe", ["café"], "r2d2")["F1"] == 0
