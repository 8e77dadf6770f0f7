#!/usr/bin/env bash
# The chart's defaults as plain YAML, for clusters without Helm.
set -euo pipefail
cd "$(dirname "$0")/.."
echo "# Rendered from helm/tectum by \`make generated\`. Edit the chart, not this file."
.tools/bin/helm template tectum helm/tectum --skip-tests --namespace tectum \
  | grep -vE '^\s*$|helm.sh/chart|app.kubernetes.io/managed-by'
