import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.nn.layers import Dropout
from jaxtrain.nn.norms import BatchNorm

X = np.random.default_rng(0).normal(3, 2, (4, 3, 3, 2)).astype(np.float32)


def test_live_statistics_span_devices_and_are_stored_as_pytorch_does():
    norm = BatchNorm(frozen=False, axis="devices")
    variables = norm.init(jax.random.key(0), X)
    apply = jax.vmap(lambda x: norm.apply(variables, x, mutable="batch_stats"), axis_name="devices")
    y, updated = apply(X.reshape(2, 2, 3, 3, 2))
    rows = X.reshape(-1, 2)
    np.testing.assert_allclose(y.reshape(-1, 2), (rows - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5), atol=1e-5)
    np.testing.assert_allclose(updated["batch_stats"]["mean"][1], 0.1 * rows.mean(0), rtol=1e-5)
    np.testing.assert_allclose(updated["batch_stats"]["var"][1], 0.9 + 0.1 * rows.var(0, ddof=1), rtol=1e-5)
    np.testing.assert_allclose(norm.apply(variables, X), X, rtol=1e-4)


def test_frozen_modules_run_in_evaluation_mode():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, keys):
            return Dropout(0.5)(BatchNorm(frozen=False)(x), keys)

    class Pair(nn.Module):
        @nn.compact
        def __call__(self, x, keys):
            return Layer(name="frozen")(x, keys), Layer(name="live")(x, keys)

    keys = jax.random.split(jax.random.key(0), 4)
    variables = Pair().init(keys[0], X, None)
    with evaluation_mode(["frozen.*"]):
        (frozen, live), updated = Pair().apply(variables, X, keys, mutable="batch_stats")
    np.testing.assert_allclose(frozen, X, rtol=1e-4)
    assert 0.3 < jnp.mean(live == 0) < 0.7
    assert [bool(stats["BatchNorm_0"]["mean"].any()) for stats in updated["batch_stats"].values()] == [False, True]
