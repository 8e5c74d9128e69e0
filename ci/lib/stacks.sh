# shellcheck shell=bash
# Communication libraries under rdma-run, as an ordinary user, on the private network of ci/two-hosts.
# shellcheck source=ci/lib/preload.sh
. "$CI_DIR/lib/preload.sh"
# shellcheck source=ci/lib/conda.sh
. "$CI_DIR/lib/conda.sh"

STACK_PACKAGES=("${WORKSPACE_PACKAGES[@]}" libfabric-bin)
MIB=$((1 << 20))

# Makes $STACKS, a folder that any user can reach, and sets $CONDA to the newest libraries.
install_stacks() {
  build_workspace
  CONDA=$(conda_folder ucx=1.22 libfabric=2.6 mpich=5.0)
  STACKS=$(mktemp -d -t rdma-stacks.XXXXXX)
  trap 'rm -rf "$STACKS"' EXIT
  chmod 755 "$STACKS"
  mkdir -m 1777 "$STACKS"/{conda,home}
  install "$BIN/rdma-run" "$STACKS"
  gcc -O1 -Wall -Wextra -Werror -o "$STACKS/mpich" ci/stacks/mpi.c \
    -I"$CONDA/include" -L"$CONDA/lib" -lmpi "-Wl,-rpath,$STACKS/conda/lib,-rpath-link,$CONDA/lib"
  export CONDA STACKS
}

# with_stacks FUNCTION: calls it in the rig. The libraries are kept from their own shared memory and TCP.
with_stacks() {
  under ci/two-hosts --device soft -- enter_stacks "$1"
}

enter_stacks() {
  mount --bind "$CONDA" "$STACKS/conda"
  find_user
  AS_USER+=(env -C "$STACKS/home" -u RDMA_SOFT_ADDR HOME="$STACKS/home")
  export PATH=$STACKS:$PATH UCX_TLS=rc_verbs,ud_verbs,self MPIR_CVAR_NOLOCAL=1
  # MPICH flushes connections that its peers may have closed, and then waits for the retries to run out.
  export UCX_RC_TIMEOUT=250ms
  "$1"
}

# on_link LINK [OPTION...]: makes `preloaded` and `both` use rdma-run.
on_link() {
  link=$1
  PRELOADED=("${AS_USER[@]}" rdma-run --report --require-traffic --link "$@" --)
}

# reported WORDS: the sum of a figure over the reports in $log.
reported() {
  grep -oP "rdma-run: soft: .*?\\K[0-9]+(?= $1)" "$log" | awk '{ sum += $1 } END { print sum + 0 }'
}

# carries BYTES COMMAND...: the command succeeds, and at least that much crosses the device, on $link.
carries() {
  log=$(mktemp "$CI_SCRATCH/carried.XXXXXX")
  "${@:2}" 2>&1 | tee "$log"
  (($(reported bytes) >= $1))
  # UCX sets up its connections by datagrams, which are always on UDP.
  if [[ $link == shm ]]; then
    (($(reported 'in shared memory') * 2 > $(reported messages)))
  else
    (($(reported 'in shared memory') == 0))
  fi
}

# ucx_perftest_case PROGRAM TEST [OPTION...]. It cannot check its data.
ucx_perftest_case() {
  carries $((6 * MIB)) both tcp '^ +100 ' "$1" -p @ -- "$1" 127.0.0.1 -p @ -f -s 65536 -n 100 -w 1 -t "${@:2}"
}

# fi_pingpong_case ENDPOINT [VARIABLE=VALUE...]
fi_pingpong_case() {
  local words=(env "${@:2}" fi_pingpong -p verbs -e "$1" -c -I 4)
  carries $((8 * MIB)) both tcp '^1m +4 +=4 ' "${words[@]}" -B @ -- "${words[@]}" -P @ 127.0.0.1
}

# mpi_case COMMAND...: it runs ci/stacks/mpi.c on four ranks.
mpi_case() {
  carries $((16 * MIB)) "$@"
  grep -x '4 ranks checked their data' "$log"
}
