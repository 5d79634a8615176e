#!/usr/bin/env bash
# Runs the sidecar under random kills and outages, then counts what was lost. See --help.
set -euo pipefail
# shellcheck source=hack/common.sh
source "$(dirname "$0")/common.sh"

exec_with_sidecar soak "$@"
