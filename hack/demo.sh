#!/usr/bin/env bash
# Shows the sidecar at work on a real control plane. With --keep, the cluster stays up to play with.
set -euo pipefail
# shellcheck source=hack/common.sh
source "$(dirname "$0")/common.sh"

exec_with_sidecar demo "$@"
