"""What GPUs and TPUs are given to run. Lowering needs neither."""

import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import jaxtrain
from jaxtrain.engine.step import precision
from jaxtrain.nn import fused_attention
from tests import support

pytestmark = pytest.mark.xdist_group("platforms")
# The depthwise convolution, the sums per class, the fusion barriers, and Winograd's form.
CPU_WORKAROUNDS = ["_cpu_depthwise_conv", "scatter_add_row", "optimization_barrier", "winograd"]


@pytest.fixture(scope="module")
def traced_step():
    return support.traced_step(
        jaxtrain.load_config("vos:aott", {"batch_size": 1, "data.crop": 65, "precision": "bf16"})
    )


def lowered(traced_step, platform):
    return traced_step.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def test_the_cpus_step_shows_every_workaround(traced_step):
    """Without this, renaming a function would make the next test pass unnoticed."""
    text = lowered(traced_step, "cpu")
    assert [name for name in CPU_WORKAROUNDS if name not in text] == []


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_step_holds_no_cpu_workaround(traced_step, platform):
    text = lowered(traced_step, platform)
    assert [name for name in CPU_WORKAROUNDS if name in text] == []
    assert "feature_group_count = 1024" in text
    products = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert products
    assert all("xbf16>" in line and "xf32>" not in line for line in products)


@pytest.mark.parametrize(
    ("spec", "settings", "capability"),
    [
        ("vos:smoke", {"model.family": "aot", "model.wired": False, "model.heads": 8, "data.crop": 33}, 8.0),
        ("vos:sam2_smoke", {"model.dropout": 0.0}, 9.0),
    ],
)
def test_fused_attention_meets_the_rules_of_cudnn(monkeypatch, spec, settings, capability):
    """JAX's own checks of the shapes run, for a pretended GPU. The AOT model has 9 cells and heads of 4 channels."""
    for module in (precision, fused_attention):
        monkeypatch.setattr(module, "cuda_compute_capability", lambda: capability)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda least: capability >= float(least))
    config = jaxtrain.load_config(spec, settings | {"precision": "bf16", "model.fused_attention": True})
    text = str(support.traced_step(config).jaxpr)
    assert "dot_product_attention_fwd" in text
    assert "dot_product_attention_bwd" in text
