# shellcheck shell=bash
# Set-up that the scripts in hack/ share. Source it; it leaves the working directory alone.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck disable=SC2034 # The scripts that build the image use it.
image_folder=$root/target/image

say() {
  printf '%s\n' "$*" >&2
}

die() {
  say "error: $*"
  exit 1
}

have() {
  command -v "$1" >/dev/null
}

# Ends the script unless every one of these programs is there.
need() {
  local program
  for program in "$@"; do
    have "$program" || die "this needs $program, which is not on PATH"
  done
}

# Prints the absolute path of the program that the variable called $1 names.
program_in() {
  local found
  if ! found=$(command -v "${!1}") || [ ! -x "$found" ]; then
    die "$1 is '${!1}', which is not a program"
  fi
  realpath -s "$found"
}

# Runs a Cargo command on this workspace.
workspace_cargo() {
  have cargo || die "cargo is not on PATH; install Rust first"
  cargo "$1" --manifest-path "$root/Cargo.toml" --locked "${@:2}"
}

# Builds one target, and prints the path of its executable wherever Cargo keeps it.
build() {
  workspace_cargo build --message-format=json-render-diagnostics "$@" |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

# Builds one of the test kit's programs, and prints its path.
kit_program() {
  build --workspace --example "$1"
}

# Prints the path of the sidecar under test: CSI_PROVISIONER, or a debug build of this checkout.
sidecar() {
  if [ -n "${CSI_PROVISIONER:-}" ]; then
    program_in CSI_PROVISIONER
  else
    # With the examples, dependencies have the same features as in tests, and are compiled only once.
    build --workspace --bin csi-provisioner --example test-driver | grep -v '/examples/test-driver$'
  fi
}

# Exports KUBEBUILDER_ASSETS, after installing a control plane into the cache if it was not set.
use_control_plane() {
  [ "$(uname -s)" = Linux ] || die "the control plane runs on Linux only"
  if [ -z "${KUBEBUILDER_ASSETS:-}" ]; then
    KUBEBUILDER_ASSETS=$("$root/hack/control-plane.sh")
  fi
  local program
  for program in etcd kube-apiserver kube-controller-manager kube-scheduler; do
    [ -x "$KUBEBUILDER_ASSETS/$program" ] ||
      die "KUBEBUILDER_ASSETS ($KUBEBUILDER_ASSETS) has no $program; unset it to have a control plane installed"
  done
  KUBEBUILDER_ASSETS=$(realpath -s "$KUBEBUILDER_ASSETS")
  export KUBEBUILDER_ASSETS
}

# Becomes the test kit's program $1, with a control plane, the sidecar and the remaining arguments.
exec_with_sidecar() {
  local program
  use_control_plane
  CSI_PROVISIONER=$(sidecar)
  export CSI_PROVISIONER
  program=$(kit_program "$1")
  exec "$program" "${@:2}"
}

# Runs the end-to-end test called $1. Cargo alone would also succeed if there were none of that name.
one_test() {
  local report
  report=$("$root/hack/test.sh" --test e2e -- --exact "$1") || die "$report"
  [[ $report == *" 1 passed"* ]] || die "there is no test called $1"
  say "Passed: $1"
}
