# shellcheck shell=bash
# What ci/test, ci/release and ci/bench share. A part is a file whose opening comment says what it does, which
# lists its Debian packages in `packages` and defines `run`.

# list_parts FOLDER
list_parts() {
  local file
  for file in "$1"/*; do
    printf '  %-16s%s\n' "${file##*/}" "$(sed -n '/^# shellcheck/d; s/^# //p' "$file" | head -n 1)"
  done
}

# choose_parts FOLDER [NAME...]: sets `parts` to those files, or to all, and installs their packages.
choose_parts() {
  local folder=$1 name wanted='' all=()
  shift
  parts=()
  for name; do
    if [[ $name == -h || $name == --help ]]; then
      usage
      list_parts "$folder"
      exit
    fi
    [[ $name != */* && -f $folder/$name ]] ||
      die "there is no part '$name'; the parts are:"$'\n'"$(list_parts "$folder")"
    parts+=("$folder/$name")
  done
  (($#)) || parts=("$folder"/*)
  command -v cargo >/dev/null || die "cargo is not on PATH; install Rust from https://rustup.rs"
  for name in "${parts[@]}"; do
    wanted+=$(packages_of "$name")$'\n' || die "cannot read the packages of $name"
  done
  mapfile -t all < <(sort -u <<<"$wanted" | sed '/^$/d')
  need_packages gcc libc6-dev jq iproute2 "${all[@]}"
}

packages_of() (
  packages=()
  # shellcheck source=/dev/null
  . "$1"
  for name in "${packages[@]}"; do echo "$name"; done
)

# enter_workspace PROFILE: parts run from the top of the checkout, and find what cargo built in $BIN.
enter_workspace() {
  cd "$CI_DIR/.." || exit
  BIN=$(cargo metadata --no-deps --format-version 1 | jq -r .target_directory)/$1
  export BIN
  # The caller's settings must not change what a part means.
  unset RDMA_DEVICE RDMA_TEST_ADDR RDMA_TEST_ADDR6 "${!RDMA_SOFT_@}"
}

# run_parts SECONDS: runs each of `parts` under that deadline, and counts its checks.
run_parts() {
  local part start passed failed total_passed=0 total_failed=0 summary=()
  CI_SCRATCH=$(mktemp -d -t rdma-test.XXXXXX)
  export CI_SCRATCH
  # timeout passes the signal on to all of the part's processes.
  trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$CI_SCRATCH"' EXIT

  for part in "${parts[@]}"; do
    echo "== ${part##*/}"
    start=$SECONDS
    : >"$CI_SCRATCH/tally"
    env --default-signal timeout --verbose -k 10 "$1" "$CI_DIR/lib/run-part" "$part" run </dev/null &
    if ! wait $! || [[ ! -s $CI_SCRATCH/tally ]]; then
      echo "FAILED  the part stopped early, or checked nothing"
      echo 0 1 >>"$CI_SCRATCH/tally"
    fi
    read -r passed failed < <(awk '{ passed += $1; failed += $2 } END { print passed, failed }' "$CI_SCRATCH/tally")
    total_passed=$((total_passed + passed)) total_failed=$((total_failed + failed))
    summary+=("$(printf '%-16s %6d %6d %7d' "${part##*/}" "$passed" "$failed" $((SECONDS - start)))")
  done

  printf '\n%-16s %6s %6s %7s\n' part passed failed seconds
  printf '%s\n' "${summary[@]}"
  echo "$total_passed passed, $total_failed failed"
  ((total_failed == 0))
}
