# shellcheck shell=bash
# Using the project from outside its checkout, as docs/install.md tells people to.

# outside COMMAND...: runs cargo where a build script that wanted a C compiler or a system library
# would fail. These builds share a target folder for the sake of the dependencies. Our own packages are
# built anew, since cargo takes one from git or from an archive to be unchanged if its version is.
outside() {
  local target=$BIN/../outside
  rm -rf "$target"/debug/{.fingerprint,build}/rdma-*
  CC=false CXX=false PKG_CONFIG=false CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0 \
    CARGO_TARGET_DIR=$target "$@"
}

# Commits the working tree to a repository of its own, and prints that one's URL. It is always the
# same URL, so that cargo keeps one clone of it.
snapshot() {
  local repository
  repository=$(realpath -m "$BIN/../snapshot.git")
  local git=(git --git-dir "$repository" --work-tree "$CI_DIR/.." -c user.name=ci -c user.email=ci@example.org)
  [[ -e $repository ]] || git init --quiet --bare --initial-branch main "$repository"
  "${git[@]}" add --all
  "${git[@]}" diff --cached --quiet || "${git[@]}" commit --quiet --no-verify --no-gpg-sign -m Snapshot
  echo "file://$repository"
}

# first_block LANGUAGE FILE: prints the first code block of that language in a Markdown file.
first_block() {
  awk -v fence='```' -v language="$1" '
    inside && $0 == fence { exit }
    inside
    $0 ~ "^" fence language "(,|$)" { inside = 1 }' "$2" | grep ''
}

# new_crate FOLDER <LINES: makes a crate of the README's example. The lines end its Cargo.toml.
new_crate() {
  mkdir -p "$1/src"
  printf '[package]\nname = "%s"\nversion = "0.1.0"\nedition = "2024"\n\n' "${1##*/}" >"$1/Cargo.toml"
  cat >>"$1/Cargo.toml"
  first_block rust "$CI_DIR/../README.md" >"$1/src/main.rs"
}

# Prints the names of the packages that people install or depend on.
public_packages() {
  cargo metadata --no-deps --format-version 1 | jq -r '.packages[] | select(.publish != []) | .name'
}
