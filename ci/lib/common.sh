# shellcheck shell=bash
# What every script here needs: errors, packages, a cache and bounded waits.

CI_DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
USER_CACHE=${XDG_CACHE_HOME:-${HOME-}/.cache}
# An ordinary user's PATH lacks depmod, modprobe and nft.
[[ :$PATH: == *:/usr/sbin:* ]] || PATH=$PATH:/usr/sbin:/sbin

# Ends the script with 125, as env and timeout do when the fault is not the command's.
die() {
  echo "${0##*/}: $*" >&2
  exit 125
}

# Prints the comment that opens the running script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

# parse_options SETTER ARGUMENT...: calls the setter with each leading option and its value, and
# leaves the rest in `command`.
parse_options() {
  local setter=$1
  shift
  while [[ ${1-} == -* ]]; do
    case $1 in
      -h | --help) usage && exit ;;
      --) shift && break ;;
    esac
    (($# > 1)) || die "$1 needs a value; see --help"
    "$setter" "$1" "$2"
    shift 2
  done
  (($#)) || die "no command given; see --help"
  command=("$@")
}

# check_number OPTION VALUE
check_number() {
  [[ $2 =~ ^[1-9][0-9]{0,6}$ ]] || die "$1 takes a whole number above zero, not '$2'"
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "run this as root first: $*"
  fi
}

update_package_lists() {
  as_root apt-get -qq update >&2 || echo "${0##*/}: some package lists could not be updated" >&2
}

# need_packages NAME...: installs those of the Debian packages that are missing.
need_packages() {
  (($#)) || return 0
  command -v dpkg-query >/dev/null || die "this needs Debian, for the packages: $*"
  local installed name missing=()
  installed=$(dpkg-query -W -f ' ${Package}=${db:Status-Status} ' "$@" 2>/dev/null) || true
  for name; do
    [[ $installed == *" $name=installed "* ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  echo "${0##*/}: installing ${missing[*]}" >&2
  update_package_lists
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
    -o Dpkg::Use-Pty=0 install --no-install-recommends "${missing[@]}" </dev/null >/dev/null ||
    die "could not install ${missing[*]}"
}

# cached FOLDER BUILDER...: unless the folder exists, has the builder fill the folder `out` in a
# scratch folder, and renames that into place. Nobody sees half an entry.
cached() {
  local entry=$1
  shift
  [[ ! -e $entry ]] || return 0
  { mkdir -p "${entry%/*}" && [[ -w ${entry%/*} ]]; } ||
    die "cannot write to ${entry%/*}; let its owner run this once, or choose another cache folder"
  (
    flock -w 1200 9 || die "another process has been building $entry for 20 minutes"
    [[ ! -e $entry ]] || exit 0
    rm -rf "$entry.partial"
    mkdir -p "$entry.partial/out"
    cd "$entry.partial" || exit
    "$@" >&2
    mv out "$entry"
    rm -rf "$entry.partial"
  ) 9>"$entry.lock" </dev/null
}

# wait_until SECONDS COMMAND...: fails if the command has not succeeded by the deadline.
wait_until() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@"; do
    ((SECONDS <= deadline)) || return 1
    sleep 0.05
  done
}

# is_listening PORT: whether a TCP socket of this network namespace listens there.
is_listening() {
  [[ -n $(ss -Hltn "sport = :$1") ]]
}
