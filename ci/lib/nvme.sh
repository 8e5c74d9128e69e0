# shellcheck shell=bash
# What the NVMe tests and benchmarks share: our target, and the kernel's target and host.

NQN=nqn.2025-01.com.example:test
HOST_NQN=nqn.2025-01.com.example:host

# start_target ARGUMENT...: starts `rdma-nvme serve`, waits until it listens, and sets `target`.
start_target() {
  local log
  log=$(mktemp "${CI_SCRATCH:-/tmp}/target.XXXXXX")
  "$BIN/rdma-nvme" serve --nqn "$NQN" "$@" >"$log" &
  target=$!
  wait_until 60 grep -q '^serving' "$log" || die "the target did not start"
  rm "$log"
}

stop_target() {
  kill "$target"
  wait "$target"
}

# start_kernel_target ADDRESS PORT MIB: exports the RAM disk /dev/ram0 through nvmet-rdma.
start_kernel_target() {
  local root=/sys/kernel/config/nvmet
  modprobe brd rd_nr=1 rd_size=$(($3 * 1024))
  modprobe nvmet-rdma
  mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
  mkdir -p "$root/subsystems/$NQN.kernel/namespaces/1" "$root/ports/1"
  (
    cd "$root/subsystems/$NQN.kernel" || exit
    echo 1 >attr_allow_any_host
    echo -n /dev/ram0 >namespaces/1/device_path
    echo 1 >namespaces/1/enable
    cd "$root/ports/1" || exit
    echo rdma >addr_trtype
    echo ipv4 >addr_adrfam
    echo "$1" >addr_traddr
    echo "$2" >addr_trsvcid
    ln -s "$root/subsystems/$NQN.kernel" subsystems
  )
}

# disk_of NQN: prints the block device of the subsystem's first namespace, or fails.
disk_of() {
  local name disk
  name=$(grep -lsx "$1" /sys/class/nvme-subsystem/*/subsysnqn) || return
  for disk in "${name%/*}"/nvme*n1; do
    [[ -b /dev/${disk##*/} ]] && echo "/dev/${disk##*/}" && return
  done
  return 1
}

# connect_kernel_host NQN ADDRESS PORT: connects nvme-rdma, and waits for the disk.
connect_kernel_host() {
  modprobe nvme-rdma
  nvme connect -t rdma -n "$1" -a "$2" -s "$3" -q "$HOST_NQN" --reconnect-delay 1 >&2
  wait_until 60 disk_of "$1" >/dev/null
}
