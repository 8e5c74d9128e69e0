# shellcheck shell=bash
# The program in ci/peers, which uses the other Rust bindings.

PEER_PACKAGES=(cmake clang libclang-dev libnl-3-dev libnl-route-3-dev pkg-config make)

build_peers() {
  cargo build --quiet --release --locked --manifest-path ci/peers/Cargo.toml --target-dir ci/peers/target
}
