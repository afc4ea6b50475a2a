# shellcheck shell=bash
# Shared by the scripts: where downloaded tools are kept, and how they are installed.

cache=${SSD_BENCH_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/ssd-bench/tools}
mkdir -p "$cache"

# need PROGRAM HOW: stops with advice unless PROGRAM is on the PATH.
need() {
  command -v "$1" >/dev/null || {
    echo "$0 needs $1: $2" >&2
    exit 2
  }
}

# once NAME COMMAND...: runs `COMMAND... $cache/NAME` unless it has already succeeded.
once() {
  local folder=$cache/$1
  shift
  [ -e "$folder/.complete" ] && return
  echo "setting up $folder" >&2
  rm -rf "$folder"
  "$@" "$folder" >&2
  touch "$folder/.complete"
}

# conda_packages PACKAGE... FOLDER. micromamba checks each against the channel's hash.
conda_packages() {
  need micromamba "see https://mamba.readthedocs.io"
  micromamba create --quiet --yes --override-channels --channel conda-forge \
    --prefix "${*: -1}" "${@:1:$#-1}"
}

# python_packages PACKAGE... FOLDER
python_packages() {
  need python3 "install Python 3.11 or later"
  python3 -m venv "${*: -1}"
  "${*: -1}/bin/pip" install --quiet uv==0.13.15
  "${*: -1}/bin/uv" pip install --quiet --python "${*: -1}/bin/python" "${@:1:$#-1}"
}

# debian_program PROGRAM PACKAGE...: installs PROGRAM if this is root on Debian, or says it is missing.
debian_program() {
  if ! command -v "$1" >/dev/null && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && apt-get install -qq --yes "${@:2}" >&2
  fi
  need "$1" "install it with your system's package manager (on Debian: ${*:2})"
}

# find_ssd_bench: exports SSD_BENCH, the binary to test, which it builds unless that is set.
find_ssd_bench() {
  if [ -z "${SSD_BENCH:-}" ]; then
    cargo build --locked
    SSD_BENCH=$(realpath "${CARGO_TARGET_DIR:-target}/debug/ssd-bench")
  fi
  export SSD_BENCH
}

# python_engines: makes $engines, an environment with transformers and mlx-lm.
python_engines() {
  local mlx='mlx[cpu]'
  [ "$(uname -s)" != Darwin ] || mlx=mlx
  once engines-2 python_packages torch==2.16.0 transformers==5.27.1 mlx-lm==0.32.2 "$mlx==0.32.3" pytest
  export engines=$cache/engines-2
  # With the same uv, the engines that ssd-bench installs for itself share these packages' files.
  export UV=$engines/bin/uv
  # Each sample imports its engine anew, which takes three times as long from source.
  unset PYTHONDONTWRITEBYTECODE
}
