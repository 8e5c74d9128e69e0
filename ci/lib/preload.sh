# shellcheck shell=bash
# Running stock programs on the preloaded device.

# Builds the library and copies it to $PRELOAD_DIR, where any user can read it. Sets
# $PRELOADED to the words that run a command with it, as an ordinary user even under root.
install_preload() {
  build_workspace
  PRELOAD_DIR=$(mktemp -d -t rdma-preload.XXXXXX)
  trap 'rm -rf "$PRELOAD_DIR"' EXIT
  chmod 755 "$PRELOAD_DIR"
  install -m 644 "$BIN/librdma_preload.so" "$PRELOAD_DIR"
  PRELOADED=(env -C "$PRELOAD_DIR" LD_PRELOAD="$PRELOAD_DIR/librdma_preload.so")
  ((EUID)) || PRELOADED=(setpriv --reuid=65534 --regid=65534 --clear-groups "${PRELOADED[@]}")
}

# preloaded SECONDS COMMAND...
preloaded() {
  timeout -k 5 "$1" "${PRELOADED[@]}" "${@:2}"
}
