# shellcheck shell=bash
# Assertions about rdma-fabric inside ci/subnet, and its comparison with infiniband-diags.
# shellcheck disable=SC2016 # the dollars are jq's

RESULT=${SUBNET-}/result

# The simulator reports a lost packet at once, so only a stopped manager costs the time-out.
fabric() {
  simulated "$BIN/rdma-fabric" "$@" --timeout 5
}

# from_host NODE COMMAND...
from_host() {
  SIM_HOST=$1 "${@:2}"
}

# holds FILTER: the last result passes the jq filter.
holds() {
  jq -e "$1" "$RESULT" >/dev/null || { echo "not true: $1" && head -c 4000 "$RESULT" && false; }
}

# has_outcome STATUS EXPECTED_STATUS KINDS
has_outcome() {
  local kinds
  kinds=$(jq -r '[.findings[]?.kind] | sort | join(" ")' "$RESULT")
  [[ "$1 $kinds" != "$2 $3" ]] || return 0
  echo "expected status $2 and '$3', and got $1 and '$kinds'"
  jq -r '.findings[:20][].message' "$RESULT"
  return 1
}

# finds STATUS KINDS ARGUMENT...: the findings are exactly those, in alphabetical order.
finds() {
  local status=0
  fabric "${@:3}" --json >"$RESULT" || status=$?
  has_outcome "$status" "$1" "$2"
}

# says STATUS PATTERN ARGUMENT...
says() {
  local status=0 text
  text=$(fabric "${@:3}" 2>&1) || status=$?
  ((status == $1)) && grep -q "$2" <<<"$text" && return
  echo "expected status $1 and '$2' from ${*:3}, and got $status and: $text"
  return 1
}

# meanwhile STATUS KINDS COMMAND...: like `finds`, for `health --interval`, which stands still between
# its two readings while the command runs.
meanwhile() {
  local status=0 pid line
  mkfifo "$SUBNET/notes"
  env -C "$SUBNET" ibsim-run "$BIN/rdma-fabric" health --interval 2 --json --timeout 5 \
    >"$RESULT" 2>"$SUBNET/notes" &
  pid=$!
  while read -r line && [[ $line != 'reading the counters again'* ]]; do :; done <"$SUBNET/notes"
  kill -STOP "$pid"
  rm "$SUBNET/notes"
  "${@:3}"
  kill -CONT "$pid"
  wait "$pid" || status=$?
  has_outcome "$status" "$1" "$2"
}

# set_counters NODE PORT NAME=VALUE...
set_counters() {
  local setting
  for setting in "${@:3}"; do console "PerformanceSet \"$1\"[$2] PortCounters.$setting"; done
}

lid_of() {
  fabric discover --json | jq --arg name "$1" '.nodes[] | select(.name == $name).ports[0].lid'
}

# Each cable in both directions: LID, port and GUID, the rate, the same of the peer, and the names.
cables_of_ibnetdiscover() {
  simulated ibnetdiscover --ports | awk '$7 == "-" { $1 = $7 = $8 = ""; print }' | tr -s ' ' | sort
}

our_cables() {
  fabric discover --json | jq -r '
    INDEX(.nodes[]; .guid) as $nodes
    | def address($node; $port):
        first($node.ports[] | select(.number == if $node.kind == "switch" then 0 else $port end))
        | "\(.lid // 0) \($port) \(.guid)";
    .nodes[] | . as $node | .ports[] | select(.peer) | $nodes[.peer.node] as $peer
    | " \(address($node; .number)) \(.rate.lanes)x \(.rate.speed) \(address($peer; .peer.port))"
      + " ( \([$node.name, $peer.name] | map("'\''\(.)'\''") | join(" - ")) )"' | sort
}

discover_agrees() {
  local options
  cables_of_ibnetdiscover >"$SUBNET/cables"
  [[ -s $SUBNET/cables ]]
  our_cables | diff "$SUBNET/cables" -
  # Their snapshots must read as our own does, apart from the states, which they leave out.
  fabric discover --json | jq '.nodes | map(.ports |= map(select(.peer or .guid) | del(.state, .physical_state)))' >"$SUBNET/nodes"
  for options in '' '--grouping --full'; do
    # shellcheck disable=SC2086
    simulated ibnetdiscover $options >"$SUBNET/snapshot"
    fabric discover --from "$SUBNET/snapshot" --json | jq .nodes | diff "$SUBNET/nodes" -
  done
  finds 0 '' diff "$SUBNET/snapshot"
  # This one knows adapters by their ports' GUIDs, and has the tool's progress in it.
  simulated ibnetdiscover --show --ports >"$SUBNET/report"
  finds 0 '' diff "$SUBNET/report"
}

# The file that the simulator read, its own dump, and OpenSM's list of links, which has ibdiagnet's form.
other_tools_files_agree() {
  local file start
  start=$(wc -c <"$SUBNET/log")
  console Dump
  tail -c "+$((start + 1))" "$SUBNET/log" >"$SUBNET/dump"
  for file in topology dump node1/opensm-subnet.lst; do finds 0 '' diff "$SUBNET/$file"; done
}

# trace_agrees PAIRS: the ports out and in at each hop, between LIDs that a fixed seed picks.
trace_agrees() {
  local lids from to pair
  fabric discover --json >"$SUBNET/snapshot"
  mapfile -t lids < <(jq '.nodes[].ports[] | select(.lid) | .lid + range(pow(2; .lmc // 0))' "$SUBNET/snapshot")
  RANDOM=1
  for ((pair = 0; pair < $1; pair++)); do
    from=${lids[RANDOM % ${#lids[@]}]} to=${lids[RANDOM % ${#lids[@]}]}
    simulated ibtracert "$from" "$to" |
      sed -nE 's/^\[([0-9]+)\] -> .* \{(0x[0-9a-f]+)\}\[([0-9]+)\].*/\1 \2 \3/p' >"$SUBNET/hops"
    finds 0 '' trace "$from" "$to"
    jq -r --slurpfile all "$SUBNET/snapshot" '.hops[] | .to as $to
      | ($all[0].nodes[] | select(.guid == $to.node) | .ports[] | select(.number == $to.port).guid) as $guid
      | "\(.from.port) \($guid // $to.node) \($to.port)"' "$RESULT" | diff "$SUBNET/hops" -
  done
}

sm_agrees() {
  local lid guid priority state master=''
  fabric sm --json >"$RESULT" || (($? == 1))
  holds '.managers[0].state == "master"'
  while read -r lid guid priority state; do
    # Without a LID, sminfo asks the master.
    simulated sminfo ${master:+"$lid"} |
      grep -x "sminfo: sm lid $lid sm guid $(printf '%#x' "$guid"), .* priority $priority state . SMINFO_${state^^}"
    master=seen
  done < <(jq -r '.managers[] | "\(.lid) \(.guid) \(.priority) \(.state)"' "$RESULT")
}

# path_agrees FROM TO
path_agrees() {
  local ends
  finds 0 '' path "$1" "$2"
  ends=$(jq -r '"\(.source_gid)-\(.destination_gid)"' "$RESULT")
  simulated saquery --sgid-to-dgid "$ends" | sed -nE 's/^\s*(\w+)\.\.+(.*)/\1 \2/p' | awk '!seen[$1]++' >"$SUBNET/record"
  field() { awk -v name="$1" '$1 == name { print $2 }' "$SUBNET/record"; }
  holds "[.source_lid, .destination_lid, .service_level, .partition_key, .mtu]
    == [$(field slid), $(field dlid), $(($(field sl))), $(($(field pkey))), $((128 << ($(field mtu) & 63)))]"
  says 3 'has no path' path "$1" fe80::dead
}
