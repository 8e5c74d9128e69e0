# shellcheck shell=bash
# Runs a server on one of two hosts and its client on the other, under ci/two-hosts.
#
# A side is `peer`, the second host, or `here`, this one; on `preload` a stock program runs here
# on the embedded device. Any other name is this host too, and needs no rig.

PROGRAM_DEADLINE=300

# on SIDE COMMAND...
on() {
  case $1 in
    peer) exec "$CI_DIR/on-peer" --timeout "$PROGRAM_DEADLINE" "${@:2}" ;;
    preload) set -- "$1" env "LD_PRELOAD=$BIN/librdma_preload.so" "${@:2}" ;;&
    *) exec timeout --verbose -k 5 "$PROGRAM_DEADLINE" "${@:2}" ;;
  esac
}

# address_of SIDE FAMILY, where the family is 4 or 6.
address_of() {
  local name=RDMA_TEST_ADDR${2#4}
  [[ $1 != peer ]] || name=RDMA_PEER_ADDR${2#4}
  echo "${!name}"
}

# server_socket FAMILY
server_socket() {
  local address
  address=$(address_of "$server" "$1")
  if [[ $1 == 6 ]]; then echo "[$address]:$port"; else echo "$address:$port"; fi
}

# gid_of SIDE FAMILY: the index of that address. The guest's first GID is link-local, and the
# embedded device has only the address that `use_family` gave it.
gid_of() {
  case $1$2 in
    peer4) echo 1 ;;
    peer6) echo 2 ;;
    *) echo 0 ;;
  esac
}

use_family() {
  RDMA_SOFT_ADDR=$(address_of here "$1")
}

# await_listener SIDE tcp|cm
await_listener() {
  local probe
  case $1-$2 in
    *-tcp) probe="grep -qs ':$(printf %04X "$port") 0*:0000 0A' /proc/net/tcp /proc/net/tcp6" ;;
    peer-cm) probe="rdma resource show cm_id | grep -q 'LISTEN.*:$port '" ;;
    # The embedded connection manager claims a port with a Unix socket named for it.
    *-cm) probe="grep -q '@rdma-soft/cm/.*/$port\$' /proc/net/unix" ;;
  esac
  (on "${1/preload/here}" sh -c "until $probe; do sleep 0.05; done")
}

# await_both PID PID: fails if either process does. The other is then given a moment to say what it
# saw, and not the rest of its deadline.
await_both() {
  local first=$1 second=$2 status=0
  has_ended() { [[ ! -e /proc/$1 ]]; }
  until has_ended "$first"; do
    read -r first second <<<"$second $first"
    sleep 0.05
  done
  wait "$first" || status=$?
  ((status == 0)) || wait_until 1 has_ended "$second" || kill "$second"
  wait "$second" && return "$status"
}

# meet tcp|cm MAKER [ARGUMENT...]: runs a server on the side $server and, once it listens on $port,
# a client on the side $client. `MAKER SIDE ARGUMENT...` sets `words` to the command for a side.
# Both must succeed. Their output is printed, and left in $server_log and $client_log.
meet() {
  local kind=$1 maker=$2 words server_pid status=0
  shift 2
  server_log=$(mktemp "$CI_SCRATCH/server.XXXXXX")
  client_log=$(mktemp "$CI_SCRATCH/client.XXXXXX")
  "$maker" "$server" "$@"
  echo "server, $server: ${words[*]}"
  on "$server" "${words[@]}" &>"$server_log" &
  server_pid=$!
  "$maker" "$client" "$@"
  echo "client, $client: ${words[*]}"
  (await_listener "$server" "$kind" && on "$client" "${words[@]}") &>"$client_log" &
  await_both "$server_pid" $! || status=$?
  cut -c -400 "$server_log" | sed 's/^/server: /'
  cut -c -400 "$client_log" | sed 's/^/client: /'
  return "$status"
}

# in_both_roles NAME SIDE FUNCTION [ARGUMENT...]: checks the function twice, with `server` and
# `client` set to the side and the second host each way round, and with a fresh `port`.
in_both_roles() {
  local name=$1 side=$2 server client
  shift 2
  server=$side client=peer port=$((${port:-20000} + 1))
  check "$name, we serve" "$@"
  server=peer client=$side port=$((port + 1))
  check "$name, the peer serves" "$@"
}
