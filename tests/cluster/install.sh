#!/usr/bin/env bash
# Installs the launchers and the object store that these tests start. It needs Debian or Ubuntu, root, and micromamba.
set -euo pipefail
tools=$(cd "$(dirname "$0")/../.." && pwd)/.venv/tools

packages=(iproute2 munge openmpi-bin slurm-client slurmctld slurmd)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends "${packages[@]}"
fi
[ -x "$tools/bin/weed" ] || micromamba create --quiet --yes --prefix "$tools" --channel conda-forge 'openmpi>=5' seaweedfs
