#!/bin/bash
# Run a scan on every host of an existing Cloud TPU VM slice, from a checkout:
#     experiments/tpu_vm.sh NAME ZONE classify --data=gs://BUCKET/data --out=gs://BUCKET/run ...
# The hosts share no disk, so --out is a bucket that their service account may write to.
# Every host needs Python 3.14 (name it in TPU_PYTHON). TFDS_DATA_DIR is passed on.
# After a pre-emption, run the same command again.
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 NAME ZONE STUDY [flags]" >&2
    exit 2
fi
name=$1
where=(--zone="$2" --worker=all)
shift 2

wheels=$(mktemp -d)
trap 'rm -r "$wheels"' EXIT
python3 -m pip wheel --quiet --no-deps --wheel-dir "$wheels" "$(dirname "$0")/.."
wheel=$(basename "$wheels"/*.whl)

gcloud compute tpus tpu-vm scp "$wheels/$wheel" "$name:" "${where[@]}"
# pip skips a wheel whose version it has, so the second install puts this code in place.
gcloud compute tpus tpu-vm ssh "$name" "${where[@]}" --command="
    ${TPU_PYTHON:-python3.14} -m venv sae-jax-env &&
    sae-jax-env/bin/pip install --quiet './${wheel}[tpu]' &&
    sae-jax-env/bin/pip install --quiet --force-reinstall --no-deps './$wheel' &&
    TFDS_DATA_DIR=$(printf '%q' "${TFDS_DATA_DIR:-}") \
    sae-jax-env/bin/sae-jax $(printf '%q ' "$@") --distributed"
