# shellcheck shell=bash
# The functions that the parts of ci/bench use.

# build_release CARGO_ARGUMENT...: the programs land in $BIN.
build_release() {
  cargo build --quiet --release --locked "$@"
}

build_memcpy() {
  rustc --edition 2024 -O -o "$BIN/memcpy" "$CI_DIR/lib/memcpy.rs"
}

# cpu INDEX: prints the first (0) or second (1) processor that this process may use.
cpu() {
  local ranges range cpus=()
  IFS=, read -ra ranges < <(sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status)
  for range in "${ranges[@]}"; do
    mapfile -t -O "${#cpus[@]}" cpus < <(seq "${range%-*}" "${range#*-}")
  done
  echo "${cpus[$1 % ${#cpus[@]}]}"
}

# pinned INDEX COMMAND...: runs it on that processor, for two minutes at most.
pinned() {
  timeout --foreground -k 5 120 taskset -c "$(cpu "$1")" "${@:2}"
}

# loopback_figure FILTER ARGUMENT...: one figure of rdma-bench, with each end on a processor of its
# own. The device is the guest's, or else the embedded one.
loopback_figure() {
  timeout 120 "$BIN/rdma-bench" "${@:2}" --loopback -d "${RDMA_DEVICE:-soft}" \
    --pin "$(cpu 0),$(cpu 1)" --json | jq ".results[0] | $1"
}

# Left to roam, rxe's work lands on either end's processor, and a run's median on either of two values.
pin_kernel_work() {
  echo 1 >/sys/devices/virtual/workqueue/cpumask
}

# Prints a TCP port that nothing uses, below the range that the kernel hands out.
unused_port() {
  local port
  for port in $(shuf -i 20000-32000 -n 100); do
    [[ -n $(ss -Hatn "sport = :$port") ]] || { echo "$port" && return; }
  done
  die "found no free TCP port"
}

# pair PORT SERVER... -- CLIENT...: starts the server on one processor and, once it listens on the
# TCP port, the client on another. Prints the client's output. Both must succeed.
pair() {
  local port=$1 server=() pid
  shift
  while [[ $1 != -- ]]; do
    server+=("$1")
    shift
  done
  timeout -k 5 120 taskset -c "$(cpu 0)" "${server[@]}" >/dev/null &
  pid=$!
  if ! wait_until 60 is_listening "$port" || ! pinned 1 "${@:2}"; then
    kill "$pid" 2>/dev/null
    die "no result from: ${*:2}"
  fi
  wait "$pid" || die "the server failed: ${server[*]}"
}

# compare TITLE UNIT LABEL COMMAND [LABEL COMMAND]...
#
# Each command is a line of shell that prints one number; ours comes first. They run in turn, $RUNS
# times over, so that a change in the machine's speed falls on all alike.
compare() {
  local title=$1 unit=$2 labels=() commands=() samples=() round index value
  shift 2
  while (($#)); do
    labels+=("$1") commands+=("$2")
    shift 2
  done
  for ((round = 0; round < RUNS; round++)); do
    for index in "${!commands[@]}"; do
      value=$(eval "${commands[index]}") || die "${labels[index]} failed"
      [[ $value =~ ^[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?$ ]] ||
        die "${labels[index]} printed '$value', not one number"
      samples[index]+=" $value"
    done
  done
  echo "$title ($unit, $RUNS runs)"
  for index in "${!labels[@]}"; do
    printf '%s\t%s\n' "${labels[index]}" "${samples[index]}"
  done | print_comparison
}

# It also sorts the values.
AWK_MEDIAN='
  function median(values, count,    i, j, value) {
    for (i = 2; i <= count; i++) {
      value = values[i]
      for (j = i; j > 1 && values[j - 1] + 0 > value + 0; j--) values[j] = values[j - 1]
      values[j] = value
    }
    return (values[int((count + 1) / 2)] + values[int(count / 2) + 1]) / 2
  }'

# Reads lines of a label and its samples, ours first. The spread is their range over their median.
# The ratio is the median of the ratios in each round.
print_comparison() {
  awk -F '\t' "$AWK_MEDIAN"'
    function figure(x) { return sprintf(x >= 1000 ? "%.0f" : "%.4g", x) }
    BEGIN { row = "  %-28s %10s %10s %10s %7s %12s\n"; printf row, "", "median", "least", "most", "spread", "ours / this" }
    {
      count = split($2, these, " ")
      if (NR == 1) split($2, ours, " ")
      for (i = 1; i <= count; i++) ratios[i] = these[i] ? ours[i] / these[i] : 0
      middle = median(these, count)
      spread = middle ? sprintf("%.1f%%", 100 * (these[count] - these[1]) / middle) : "-"
      ratio = NR > 1 && middle ? sprintf("%.3f", median(ratios, count)) : "-"
      printf row, $1, figure(middle), figure(these[1]), figure(these[count]), spread, ratio
    }'
}
