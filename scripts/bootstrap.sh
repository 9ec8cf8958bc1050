# shellcheck shell=bash
# Installs the pinned environments of scripts/environments into the user's cache. To be sourced.

set -euo pipefail
shopt -s inherit_errexit

ROOT=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
readonly ROOT
readonly MICROMAMBA_RELEASE=2.9.0-0
readonly MICROMAMBA_SHA256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3

say() { printf 'bellows: %s\n' "$*" >&2; }

die() {
  say "$@"
  exit 1
}

have() { type -P "$1" >/dev/null; }

cache_folder() {
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/bellows
  [[ $folder == /* ]] || folder=$HOME/.cache/bellows
  if [[ $folder == *[[:space:]]* ]]; then
    # conda-forge's GCC cannot link from such a path.
    folder=/var/tmp/bellows-$EUID
    [[ -e $folder ]] || (umask 077 && mkdir -p "$folder")
    [[ -O $folder && ! -L $folder ]] || die "$folder is not yours: set XDG_CACHE_HOME to a path without spaces"
  fi
  mkdir -p "$folder" || die "cannot create $folder: set XDG_CACHE_HOME to a writable folder"
  echo "$folder"
}

# lock FILE WHAT: holds the lock until this shell and its children end.
lock() {
  have flock || die "flock is missing: install util-linux"
  exec 9>"$1"
  flock --nonblock 9 && return
  say "waiting for another $2"
  flock 9
}

download() {
  local url=$1 file=$2
  if have curl; then
    curl --fail --location --silent --show-error --retry 3 --connect-timeout 20 --output "$file" "$url"
  elif have wget; then
    wget --quiet --tries 3 --timeout 20 --output-document "$file" "$url"
  else
    die "downloading needs curl or wget: install one of them"
  fi
}

# Prints the path of a micromamba, which is downloaded if PATH has none.
find_micromamba() {
  type -P micromamba && return
  local program=$CACHE/micromamba-$MICROMAMBA_RELEASE
  local url=https://github.com/mamba-org/micromamba-releases/releases/download/$MICROMAMBA_RELEASE/micromamba-linux-64
  if [[ ! -x $program ]]; then
    download "$url" "$program.part" || die "cannot download $url: check the network, or put micromamba on PATH"
    [[ $(sha256sum <"$program.part") == "$MICROMAMBA_SHA256 "* ]] ||
      die "$url has the wrong checksum: try again, or put micromamba on PATH"
    chmod +x "$program.part"
    mv "$program.part" "$program"
  fi
  echo "$program"
}

# install_packages PREFIX PACKAGE...: an environment cannot be moved, so it is made in place and marked last.
install_packages() (
  local prefix=$1 micromamba package
  shift
  [[ $(uname -sm) == "Linux x86_64" ]] || die "this needs Linux on x86-64, not $(uname -sm)"
  lock "$CACHE/install.lock" installation
  [[ ! -e $prefix/.complete ]] || return 0
  micromamba=$(find_micromamba)
  say "installing $# packages from conda-forge into $prefix (once)"
  rm -rf "$prefix"
  "$micromamba" create --yes --quiet --root-prefix "$CACHE/mamba" --prefix "$prefix" \
    --override-channels --channel conda-forge "$@" </dev/null >&2 ||
    die "the installation failed: check the network and the free space in $CACHE, then try again"
  # An interrupted micromamba reports success.
  for package; do
    [[ -e $prefix/conda-meta/${package//=/-}.json ]] || die "the installation ended without $package: try again"
  done
  touch "$prefix/.complete"
)

# environment LIST...: prints the prefix of an environment that holds the packages of these lists.
environment() {
  local list files=() packages hash prefix
  for list; do files+=("$ROOT/scripts/environments/$list.txt"); done
  mapfile -t packages < <(grep -h '^[^#]' "${files[@]}")
  hash=$(printf '%s\n' "${packages[@]}" | sha256sum)
  prefix=$CACHE/${!#}-${hash:0:12}
  [[ -e $prefix/.complete ]] || install_packages "$prefix" "${packages[@]}"
  echo "$prefix"
}

CACHE=$(cache_folder)
readonly CACHE
