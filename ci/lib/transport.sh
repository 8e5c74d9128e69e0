# shellcheck shell=bash
# What the parts that test rdma::transport share.

# Prints the path of the test program.
transport_suite() {
  cargo test "${WORKSPACE[@]}" --test transport --no-run --message-format json |
    grep -oP '"executable":"\K[^"]*/transport-[^"]*'
}

# start_server COMMAND...: runs it until the calling shell ends. Sets $server to its process, and
# $address to where it says that it listens.
start_server() {
  local log
  log=$(mktemp "$CI_SCRATCH/server.XXXXXX")
  "$@" >"$log" &
  server=$!
  # shellcheck disable=SC2064 # this server, not a later one
  trap "kill $server 2>/dev/null || true" EXIT
  wait_until 120 grep -q '^listening on ' "$log"
  address=$(sed -n 's/^listening on //p' "$log")
}

# transport_examples HOST
transport_examples() {
  local server address file
  start_server "$BIN/hello" listen "$1:0"
  "$BIN/hello" connect "$address" | grep "hello from process $server"
  wait "$server"

  file=$(mktemp "$CI_SCRATCH/file.XXXXXX")
  head -c 5000001 /dev/urandom >"$file"
  start_server "$BIN/file_copy" receive "$1:0" "$file.copy"
  "$BIN/file_copy" send "$address" "$file"
  wait "$server"
  cmp "$file" "$file.copy"

  start_server "$BIN/key_value" serve "$1:0"
  "$BIN/key_value" put "$address" colour ultramarine
  "$BIN/key_value" put "$address" colour red
  [[ $("$BIN/key_value" get "$address" colour) == '"red"' ]]
  [[ $("$BIN/key_value" get "$address" shape 2>&1) == *'no such key'* ]]
  kill "$server"

  start_server "$BIN/http2" serve "$1:0"
  [[ $("$BIN/http2" get "$address" /a /b | grep -c '^200 OK "/. over HTTP/2.0 over RDMA, for .*:[1-9][0-9]*"$') == 2 ]]
  kill "$server"

  start_server "$BIN/kv_cache" serve "$1:0,$1:0"
  [[ $("$BIN/kv_cache" decode "$address" 8) == 'checked 8 requests '*'device 0 read '[1-9]*'device 1 read '[1-9]* ]]
  kill "$server"

  start_server "$BIN/grpc" serve "$1:0"
  [[ $("$BIN/grpc" call "$address" 100) == '"hello, reader at '*:[1-9]*$'"\nread 100 pages' ]]
}
