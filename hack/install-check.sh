#!/usr/bin/env bash
# Installs the last commit outside the checkout, from its packaged crate and from a git URL. Each result must name
# the commit and provision a volume. Arguments go to `cargo install`: hack/install-check.sh --debug
set -euo pipefail
# shellcheck source=hack/common.sh
source "$(dirname "$0")/common.sh"

need cargo git tar
commit=$(git -C "$root" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Installs into the folder $1 with the remaining arguments, and tries the result.
check() {
  local binary=$work/$1/bin/csi-provisioner version
  (cd "$work" && cargo install --locked --root "$@")
  version=$("$binary" --version)
  [[ $version == *"+${commit:0:12}" ]] || die "--version says '$version', but the commit is $commit"
  CSI_PROVISIONER=$binary one_test provisioning::a_claim_gets_a_volume_that_goes_with_it
  say "Installed from the $1, $version provisions a volume"
}

workspace_cargo package --no-verify --target-dir "$work"
mkdir "$work/source"
tar -xzf "$work"/package/*.crate -C "$work/source" --strip-components=1
check crate --path source "$@"
check repository --git "file://$root" --rev "$commit" "$@"
