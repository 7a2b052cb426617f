#!/usr/bin/env bash
# Runs the numerical tests and the benchmarks on a GPU. Further arguments, such as --set data.root=DAVIS, go to the latter.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}

JAX_PLATFORMS=cuda XLA_FLAGS=--xla_gpu_deterministic_ops=true XLA_PYTHON_CLIENT_PREALLOCATE=false \
    "$python" -m pytest -n 4 --dist loadgroup tests/nn tests/recipes/vos/test_{losses,model,objective,tracker}.py \
    tests/recipes/vos/sam2
"$python" benchmarks/sam2.py --size=1024

# Four clips are one GPU's share of the published batch.
published=(--set batch_size=4 --set data.crop=465 --set log_every=10 --set data.workers=8 "$@")
for model in aott deaott r50_deaotl; do
    "$python" benchmarks/vos.py --model=$model "${published[@]}"
done
"$python" benchmarks/vos.py --model=aott --set model.fused_attention=true "${published[@]}"
