# shellcheck shell=bash
# Running stock programs on the preloaded device.
# shellcheck source=ci/lib/interop.sh
. "$CI_DIR/lib/interop.sh"

# Sets AS_USER to the words that run a command as an ordinary user. That is not user 65534, who gets no
# shared memory. In a user namespace of our own, we are one already but for the capabilities.
find_user() {
  AS_USER=(setpriv --reuid=1 --regid=1 --clear-groups)
  "${AS_USER[@]}" true 2>/dev/null && return
  AS_USER=()
  ((EUID)) || AS_USER=(setpriv --securebits +noroot --inh-caps -all)
}

# Builds the library and copies it to $PRELOAD_DIR, where any user can read it. Sets
# $PRELOADED to the words that run a command with it.
install_preload() {
  build_workspace
  PRELOAD_DIR=$(mktemp -d -t rdma-preload.XXXXXX)
  trap 'rm -rf "$PRELOAD_DIR"' EXIT
  chmod 755 "$PRELOAD_DIR"
  install -m 644 "$BIN/librdma_preload.so" "$PRELOAD_DIR"
  find_user
  PRELOADED=("${AS_USER[@]}" env -C "$PRELOAD_DIR" LD_PRELOAD="$PRELOAD_DIR/librdma_preload.so")
}

# preloaded SECONDS COMMAND...
preloaded() {
  timeout -k 5 "$1" "${PRELOADED[@]}" "${@:2}"
}

# end_command SIDE SERVER... -- CLIENT...: `@` in an argument stands for the port.
end_command() {
  local word side=$server
  words=("${PRELOADED[@]}")
  for word in "${@:2}"; do
    if [[ $word == -- ]]; then side=$client; elif [[ $side == "$1" ]]; then words+=("${word/@/$port}"); fi
  done
}

# both tcp|cm PATTERN SERVER... -- CLIENT...: both must succeed, and the client must print the pattern.
both() {
  local server=first client=second port
  port=$(unused_port)
  meet "$1" end_command "${@:3}"
  grep -Eq "$2" "$client_log"
}

# alike tcp|cm PATTERN COMMAND...: for tools whose client is the server's command plus its address.
alike() {
  both "$@" -- "${@:3}" 127.0.0.1
}
