# shellcheck shell=bash
# UCX as a peer in the benchmarks.
# shellcheck source=ci/lib/conda.sh
. "$CI_DIR/lib/conda.sh"

# Sets UCX_PERFTEST, unless it is set. Debian's UCX is too old to be a fair peer.
find_ucx() {
  : "${UCX_PERFTEST:=$(conda_folder ucx=1.22 libfabric=2.6 mpich=5.0)/bin/ucx_perftest}"
  # Its other way to watch mmap patches code, which takes a second, and for ever under valgrind.
  export UCX_PERFTEST UCX_MEM_MMAP_HOOK_MODE=reloc
}
