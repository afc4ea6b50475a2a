# shellcheck shell=bash
# What the build script of mlx-sys does on a Mac, done against Apple's Linux build of MLX.
# Source it after tools.sh, from the repository's root.

: "${cache:?}"
mlx_version=0.32.2
mlx_wheel_sha256=fc5d31b90fc4f457b2f9614ed45651a567d22a6a11a03d114a90a4e10bdd8878
compilers=$cache/compilers-14
wheel=$cache/mlx-cpu-$mlx_version
bindings=$cache/mlx-bindings-$mlx_version
mlx_c=$cache/mlx-c-$mlx_version

# The C interface's source is inside the mlx-sys crate, which Cargo.lock pins by hash.
mlx_c_source() {
  cargo metadata --locked --features mlx --format-version 1 |
    grep -o '"manifest_path":"[^"]*/mlx-sys-[^"]*"' | cut -d'"' -f4 | sed 's|Cargo.toml$|src/mlx-c|'
}

fetch_wheel() {
  need python3 "install Python 3 with pip"
  mkdir "$1"
  echo "mlx-cpu==$mlx_version --hash=sha256:$mlx_wheel_sha256" >"$1/requirements.txt"
  python3 -m pip install --quiet --no-deps --require-hashes --target "$1" -r "$1/requirements.txt"
}

install_bindgen() {
  cargo install --quiet --locked --debug bindgen-cli@0.72.1 --root "$1"
}

generate_bindings() {
  local source header
  source=$(mlx_c_source)
  once bindgen-0.72.1 install_bindgen
  mkdir "$1"
  for header in "$source"/mlx/c/*.h; do echo "#include \"$header\""; done >"$1/all.h"
  local includes=("$compilers"/lib/gcc/*/*/include)
  LIBCLANG_PATH=$compilers/lib "$cache/bindgen-0.72.1/bin/bindgen" "$1/all.h" \
    --allowlist-file '.*/mlx/c/.*' --no-layout-tests --formatter prettyplease \
    --output "$1/bindings.rs" -- -I"$source" -isystem "${includes[0]}" \
    --sysroot "$compilers/x86_64-conda-linux-gnu/sysroot"
  # mlx-c declares its half types on Arm alone.
  cat >>"$1/bindings.rs" <<'RUST'
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct float16_t(pub u16);
pub type bfloat16_t = u16;
unsafe extern "C" {
    pub fn mlx_array_item_float16(res: *mut float16_t, arr: mlx_array) -> std::ffi::c_int;
    pub fn mlx_array_item_bfloat16(res: *mut bfloat16_t, arr: mlx_array) -> std::ffi::c_int;
    pub fn mlx_array_data_float16(arr: mlx_array) -> *const float16_t;
    pub fn mlx_array_data_bfloat16(arr: mlx_array) -> *const bfloat16_t;
}
RUST
}

build_mlx_c() {
  local source compiler=$compilers/bin/x86_64-conda-linux-gnu-g++
  source=$(mlx_c_source)
  mkdir "$1"
  cat >"$1/halves.h" <<'CPP'
#include "mlx/types/half_types.h"
using mlx::core::bfloat16_t;
using mlx::core::float16_t;
#define HAS_FLOAT16
#define HAS_BFLOAT16
CPP
  # mlx-rs seeds its random generator from this macOS clock.
  cat >"$1/clock.cpp" <<'CPP'
#include <ctime>
extern "C" unsigned long mach_approximate_time() { return std::time(nullptr); }
CPP
  (
    cd "$1" || exit
    printf '%s\0' "$source"/mlx/c/*.cpp clock.cpp | xargs -0 -n1 -P"$(nproc)" \
      "$compiler" -c -w -std=c++20 -fPIC -include halves.h -I"$source" -I"$wheel/mlx/include"
  )
  # The absolute soname spares every program an rpath. OpenBLAS stands before the wheel's own
  # BLAS, which is many times slower.
  "$compiler" -shared "$1"/*.o -o "$1/libmlxc.so" -Wl,-soname,"$1/libmlxc.so" \
    -Wl,--no-as-needed,--allow-shlib-undefined -Wl,-rpath,"$compilers/lib:$wheel/mlx/lib" \
    "$compilers/lib/libopenblas.so.0" "$wheel/mlx/lib/libmlx.so"
  rm "$1"/*.o
}

prepare_bindings() {
  [ "$(uname -sm)" = "Linux x86_64" ] || {
    echo "$0 needs x86-64 Linux or a Mac" >&2
    exit 2
  }
  once "${compilers##*/}" conda_packages gxx_linux-64=14.4.0 libopenblas=0.3.34 libclang=22.1.6
  once "${bindings##*/}" generate_bindings
}

prepare_library() {
  once "${wheel##*/}" fetch_wheel
  once "${mlx_c##*/}" build_mlx_c
}

# The table that stands in for the build script of mlx-sys (which declares `links = "mlx"`).
mlx_table() {
  cat <<TOML
[target.$1.mlx]
rustc-link-search = ["$mlx_c"]
rustc-link-lib = ["mlxc"]
rustc-env = { OUT_DIR = "$bindings" }
TOML
}
