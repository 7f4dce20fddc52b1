#!/usr/bin/env bash
# Prints the plain manifests. After a change to the chart: deploy/manifests.sh > deploy/manifests.yaml
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

cat <<'HEADER'
# usher in the namespace `usher`, in front of that namespace's pods with the label app=sim-server.
# Put in your own image, --endpoint-selector and --endpoint-target-ports. Made by deploy/manifests.sh from the chart.
# Unlike the chart, this runs no Valkey, whose password would be public. docs/reference/replicas.md says how to name your own.
HEADER
"$(../tests/tools.sh helm)" template usher chart --namespace usher --kube-version 1.34.0 \
  --set image.repository=registry.example.com/usher --set pool.selector=app=sim-server --set state.valkey.enabled=false |
  grep -v -e '^# Source: ' -e '^$'
