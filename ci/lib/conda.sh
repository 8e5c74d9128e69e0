# shellcheck shell=bash
# Programs that Debian 12 lacks, from conda-forge. They are unpacked into the user's cache folder.

TOOL_CACHE=$USER_CACHE/rdma-tools/v1

# micromamba is itself on conda-forge. The conda project's library on PyPI fetches it from there.
fetch_micromamba() {
  need_packages python3-venv ca-certificates
  /usr/bin/python3 -m venv venv
  venv/bin/pip install --quiet --only-binary :all: py-rattler==0.28.0
  venv/bin/python "$CI_DIR/lib/fetch_micromamba.py" out ||
    die "could not fetch micromamba from conda-forge; install it, and put it on PATH"
}

# conda_create FOLDER [OPTION...] PACKAGE...
conda_create() {
  local micromamba
  if ! micromamba=$(command -v micromamba); then
    cached "$TOOL_CACHE/micromamba" fetch_micromamba
    micromamba=$TOOL_CACHE/micromamba/bin/micromamba
  fi
  "$micromamba" create --quiet --yes --root-prefix "$TOOL_CACHE/mamba" --override-channels \
    --channel conda-forge --prefix "$@" >&2 || die "could not get from conda-forge: ${*:2}"
}

# conda_folder PACKAGE=VERSION... [OPTION...]: prints the name of a cached folder that has them.
conda_folder() {
  local name="$*"
  local folder=$TOOL_CACHE/${name// /+}
  fill() { rmdir out && conda_create "$PWD/out" --relocate-prefix "$folder" "$@"; }
  cached "$folder" fill "$@"
  echo "$folder"
}

# use_conda PACKAGE=VERSION...: puts their programs first on PATH. Their dependencies are left out,
# as they would bring another C compiler and C library.
use_conda() {
  PATH=$(conda_folder "$@" --no-deps)/bin:$PATH
}

minimum_rust() {
  grep -oP '^rust-version = "\K[^"]+' "$CI_DIR/../Cargo.toml"
}

# use_rust VERSION [TARGET]: that toolchain, with a target folder of its own.
use_rust() {
  use_conda "rust=$1" "rust-std-$HOSTTYPE-unknown-linux-gnu=$1" ${2:+"rust-std-$2=$1"}
  unset RUSTC RUSTDOC
  [[ $(rustc --version) == "rustc $1"[.\ ]* ]] || die "wanted Rust $1, and got $(rustc --version)"
  export CARGO_TARGET_DIR=${BIN%/*}/rust-$1 CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
}
