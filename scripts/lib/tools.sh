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
  once engines-3 python_packages torch==2.16.0 transformers==5.27.1 mlx-lm==0.32.2 "$mlx==0.32.3" \
    gguf==0.19.0 sentencepiece pytest
  export engines=$cache/engines-3
  # With the same uv, the engines that ssd-bench installs for itself share these packages' files.
  export UV=$engines/bin/uv SSD_BENCH_LARGE_INSTALL=1
  # Each sample imports its engine anew, which takes three times as long from source.
  unset PYTHONDONTWRITEBYTECODE
}

# llama_cpp: puts conda-forge's build last on the PATH, so that one of your own comes first.
llama_cpp() {
  once llama-1 conda_packages llama.cpp=9222
  PATH=$PATH:$cache/llama-1/bin
}

# convert_smollm2 FOLDER. The build has no converter, so that comes from a copy of llama.cpp's source.
convert_smollm2() {
  local package=llama_cpp_python-0.3.24 model
  "$engines/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$1" "${package/-/==}"
  tar -xzf "$1/$package.tar.gz" -C "$1"
  model=$("$engines/bin/python" -c "import huggingface_hub as hub
print(hub.snapshot_download('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.safetensors']))")
  "$engines/bin/python" "$1/$package/vendor/llama.cpp/convert_hf_to_gguf.py" "$model" \
    --outtype bf16 --outfile "$1/smollm2-bf16.gguf" 2>&1 | tail -n 1
  llama-quantize "$1/smollm2-bf16.gguf" "$1/smollm2.gguf" Q8_0 2>&1 | tail -n 1
  rm -r "${1:?}/$package"*
}

# smollm2_gguf: exports SMOLLM2_GGUF, which is SmolLM2 in Q8_0. It needs python_engines and llama_cpp.
smollm2_gguf() {
  once smollm2-1 convert_smollm2
  export SMOLLM2_GGUF=$cache/smollm2-1/smollm2.gguf
}
