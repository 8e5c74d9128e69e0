# shellcheck shell=bash
# What a command inside ci/subnet can do to the simulated subnet. Its files are in $SUBNET.

# shellcheck disable=SC2034 # for those who source this
SUBNET_PACKAGES=(ibsim-utils opensm infiniband-diags python3)

# simulated PROGRAM [ARGUMENT...]: runs it on the host in SIM_HOST, or on the first.
simulated() {
  env -C "$SUBNET" ibsim-run "$@" 2> >(grep --line-buffered -v 'sim_connect: attached' >&2)
}

prompts() {
  grep -ao 'sim> ' "$SUBNET/log" | wc -l
}

has_more_prompts() {
  (($(prompts) > $1))
}

# console LINE...: has ibsim carry out each, such as 'Unlink "leaf1"[3]'.
console() {
  local line before
  for line; do
    before=$(prompts)
    echo "$line" >"$SUBNET/console"
    wait_until 60 has_more_prompts "$before" || die "ibsim did not take: $line"
  done
}

# manager_says HOST WORDS [TIMES]
manager_says() {
  local count
  count=$(grep -cs "$2" "$SUBNET/$1/log") && ((count >= ${3-1}))
}

# start_manager HOST [OPENSM_OPTION...]: waits until the subnet is up, or the manager stands by.
# It sweeps only on a trap or SIGHUP, and a standby takes over in under two seconds.
start_manager() {
  local folder=$SUBNET/$1
  rm -rf "$folder"
  mkdir "$folder"
  printf '%s\n' 'force_log_flush TRUE' 'sminfo_polling_timeout 250' 'polling_retry_number 4' \
    "${MANAGER_SETTINGS-}" >"$folder/settings"
  SIM_HOST=$1 OSM_TMP_DIR=$folder OSM_CACHE_DIR=$folder env -C "$folder" ibsim-run \
    opensm -F settings -f "$folder/log" --sweep 0 "${@:2}" &>"$folder/output" &
  echo $! >"$folder/pid"
  disown
  wait_until 600 manager_says "$1" 'SUBNET UP\|Entering STANDBY' ||
    die "opensm did not start: $(tail "$folder/output" "$folder/log")"
}

# start_our_manager HOST [OPTION...]: as start_manager, for `rdma-fabric manage`.
start_our_manager() {
  local folder=$SUBNET/$1
  rm -rf "$folder"
  mkdir "$folder"
  SIM_HOST=$1 env -C "$folder" ibsim-run "$BIN/rdma-fabric" manage "${@:2}" &>"$folder/log" &
  echo $! >"$folder/pid"
  disown
  wait_until 120 manager_says "$1" 'the subnet is up\|watching the manager' ||
    die "rdma-fabric manage did not start: $(tail "$folder/log")"
}

# signal_manager SIGNAL HOST
signal_manager() {
  kill "-$1" "$(<"$SUBNET/$2/pid")"
}
