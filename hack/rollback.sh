#!/usr/bin/env bash
# Tests an upgrade from the first release and a rollback to it. Builds that release once, unless FIRST_RELEASE names it.
set -euo pipefail
# shellcheck source=hack/common.sh
source "$(dirname "$0")/common.sh"

commit=1a5dd15
cached=${XDG_CACHE_HOME:-$HOME/.cache}/csi-provisioner/release-$commit/csi-provisioner

build_first_release() (
  need git tar cargo
  git -C "$root" cat-file -e "$commit^{commit}" ||
    die "this checkout lacks commit $commit; run git fetch --unshallow, or set FIRST_RELEASE"
  mkdir -p "${cached%/*}"
  folder=$(mktemp -d "${cached%/*}/build.XXXXXX")
  trap 'rm -rf "$folder"' EXIT
  git -C "$root" archive "$commit" | tar -x -C "$folder"
  cargo build --manifest-path "$folder/Cargo.toml" --target-dir "$folder/target" --locked --bin csi-provisioner
  mv "$folder/target/debug/csi-provisioner" "$cached"
)

if [ -n "${FIRST_RELEASE:-}" ]; then
  FIRST_RELEASE=$(program_in FIRST_RELEASE)
else
  if [ ! -x "$cached" ]; then
    build_first_release
  fi
  FIRST_RELEASE=$cached
fi
export FIRST_RELEASE
exec "$root/hack/test.sh" --test e2e -- --ignored rollback:: "$@"
