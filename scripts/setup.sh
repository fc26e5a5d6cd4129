#!/bin/bash
# shellcheck disable=SC2317,SC2329 # Groups and probes are called by name.
set -euo pipefail

usage() {
  cat <<'END'
Usage: setup.sh [--check | --conda] GROUP...

Installs what these groups lack. Whatever is already usable is left alone, wherever it came from. Python packages come
from pip. The rest comes from apt (Debian 12 and 13, Ubuntu 22.04 and 24.04), or, without root or without apt, from
conda-forge into the checkout's deps/ folder.

  --check  name what is missing, and install nothing
  --conda  take the compiler and the libraries from conda-forge, whatever the system has

  build    the compiler and libraries
  cuda     the headers of cudnn-frontend and CUTLASS, if nvcc is installed and CUDA is not no
  test     Catch2, GNU time, pytest, NumPy and h5py
  interop  PyTorch, transformers, PEFT, TRL, timm, neuraloperator, ONNX, PyArrow and TensorBoard
  bench    torchao, for PyTorch's fp8 training
  lint     clang-format, clang-tidy, shellcheck, ruff and mypy
  fuzz     clang and its libFuzzer
  bundle   patchelf, and the reference BLAS and LAPACK
  release  debootstrap, Slurm, MUNGE, Fashion-MNIST, MPICH, and a cross compiler and emulator for aarch64
END
}

cache=${TESSERA_CACHE:-$HOME/.cache/tessera}
venv=$cache/python
# Each is the wheel nvidia-NAME, as NAME==VERSION and the folder of its headers.
declare -A header_folders=([cudnn-frontend==1.23.0]=include [cutlass==4.2.0.0]=cutlass_library/source/include)
deps=$(realpath "$(dirname "$0")/..")/deps
if [[ -d $deps ]]; then
  export PATH=$deps/bin:$PATH PKG_CONFIG_PATH=$deps/lib/pkgconfig:$deps/share/pkgconfig:${PKG_CONFIG_PATH:-}
fi
read -ra compiler <<<"${CXX:-g++}"

# These are taken together or not at all, since libraries built for another MPI or compiler would not mix with them.
conda_build=(gxx=14 binutils make pkg-config openmpi=5 'hdf5=2.*=nompi*' 'onednn=3.*=omp*' coin-or-cbc
  libboost-devel fmt=12 nlohmann_json xxhash zlib)

packages=() apt_only=() conda_packages=() wheels=() headers=()

# need PACKAGE CONDA_PACKAGES PROBE...: apt's PACKAGE may list alternatives as a|b; CONDA_PACKAGES may be empty.
need() {
  local names
  "${@:3}" &>/dev/null && return
  packages+=("$1")
  [[ $2 ]] || apt_only+=("$1")
  read -ra names <<<"$2"
  conda_packages+=("${names[@]}")
}
# need_wheels NAME[==VERSION]...
need_wheels() {
  local wheel version
  for wheel in "$@"; do
    [[ $wheel == *==* ]] && version=${wheel#*==} || version=
    compgen -G "$venv/lib/python*/site-packages/${wheel%==*}-$version*.dist-info" >/dev/null || wheels+=("$wheel")
  done
}

program() { PATH=$PATH:/usr/sbin command -v "$@"; } # Any one of them.
library() { pkg-config --exists "$1"; }
compiles() {
  # shellcheck disable=SC2086 # CPPFLAGS is a list of words.
  "${compiler[@]}" ${CPPFLAGS:-} -E -xc++ - "$@"
}
header() { printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | compiles; }
recent_compiler() { (($("${compiler[@]}" -dumpversion | cut -d. -f1) >= 12)) || program g++-12; }
recent_python() { python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))'; }
mpi() { if [[ ${MPI:-} ]]; then library "$MPI"; else "${MPICC:-mpicc}" -show; fi || header mpi.h; }
# Serial or parallel. The build takes the first that pkg-config knows, and otherwise the compiler's own.
recent_hdf5() {
  local name flags=()
  for name in ${HDF5:-hdf5 hdf5-serial}; do
    library "$name" && read -ra flags < <(pkg-config --cflags "$name") && break
  done
  printf '#include <H5pubconf.h>\nH5_PACKAGE_VERSION\n' | compiles -P "${flags[@]}" |
    grep -E '^"(1\.10\.([7-9]|1[0-9])|1\.12\.[1-9]|1\.1[3-9]|[2-9])'
}

group_build() {
  local all=${conda_build[*]}
  need make "$all" program make
  need g++ "$all" program "${compiler[0]}"
  need 'g++-12|g++' "$all" recent_compiler
  need binutils "$all" program ar
  need pkg-config "$all" program pkg-config
  need openmpi-bin "$all" program mpirun srun
  need libopenmpi-dev "$all" mpi
  need libhdf5-dev "$all" recent_hdf5
  need libfmt-dev "$all" library fmt
  need libxxhash-dev "$all" library libxxhash
  need coinor-libcbc-dev "$all" library cbc
  need libdnnl-dev "$all" header oneapi/dnnl/dnnl.hpp
  need libboost-program-options-dev "$all" header boost/program_options.hpp
  need nlohmann-json3-dev "$all" header nlohmann/json.hpp
}

group_cuda() {
  [[ ${CUDA:-} != no ]] || return 0
  program "${NVCC:-nvcc}" >/dev/null || return 0
  local wheel
  for wheel in "${!header_folders[@]}"; do [[ -d $cache/${wheel/==/-}/include ]] || headers+=("$wheel"); done
}

group_test() {
  need 'libcatch2-dev|catch2' catch2=3 library catch2
  need time time type -P time
  need_wheels pytest==9.2.0 pytest_xdist==3.8.0 h5py==3.16.0 numpy
}

network_wheels=(timm==1.0.32 torchvision==0.26.0 neuraloperator==2.0.0 onnx==1.24.0 onnxscript==0.7.2
  onnxruntime==1.32.0)

group_interop() {
  need_wheels pytest==9.2.0 h5py==3.16.0 torch==2.11.0 transformers==5.17.0 pyarrow==27.0.0 tensorboard==2.22.0
  need_wheels peft==0.22.0 trl==1.21.0 "${network_wheels[@]}"
  # torch.compile builds Python extensions.
  need python3-dev python=3.12 python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
}

group_bench() { need_wheels torchao==0.17.0; }

group_lint() {
  need 'clang-format-16|clang-format-17' '' program clang-format-{16..21}
  need 'clang-tidy-16|clang-tidy-17' '' program clang-tidy-{16..21}
  need 'libomp-16-dev|libomp-17-dev' '' compgen -G '/usr/lib/llvm-*/lib/clang/??/include/omp.h' # From 16 on.
  need shellcheck shellcheck program shellcheck
  need_wheels ruff==0.17.8 mypy==2.5.0
  need_wheels torch==2.11.0 transformers==5.17.0 peft==0.22.0 "${network_wheels[@]}" # mypy reads their types.
}

group_fuzz() {
  need 'clang-16|clang-17' '' program clang++-{16..21}
  need 'libclang-rt-16-dev|libclang-rt-17-dev' '' compgen -G '/usr/lib/llvm-*/lib/clang/??/lib/*/libclang_rt.fuzzer*.a'
}

group_bundle() {
  need patchelf patchelf program patchelf
  need libblas3 '' compgen -G '/usr/lib/*/blas/libblas.so.3'
  need liblapack3 '' compgen -G '/usr/lib/*/lapack/liblapack.so.3'
}

group_release() {
  need debootstrap '' program debootstrap
  need iproute2 '' program ip
  need slurmctld '' program slurmctld
  need slurmd '' program slurmd
  need slurm-client '' program sbatch
  need munge '' program munged
  need mpich '' program mpirun.mpich
  need libmpich-dev '' library mpich
  need libhdf5-dev '' library hdf5-serial
  need g++-aarch64-linux-gnu '' program aarch64-linux-gnu-g++
  need qemu-user '' program qemu-aarch64
  need mmdebstrap '' program mmdebstrap
  need dataset-fashion-mnist '' test -d /usr/share/datasets/fashion-mnist
}

# The first of a|b that this release has.
available() {
  local name
  for name in ${1//|/ }; do
    if [[ $(LC_ALL=C apt-cache policy "$name") == *"Candidate: "[0-9]* ]]; then
      echo "$name"
      return
    fi
  done
  echo "error: this system has no package ${1//|/ or }; see docs/guide/install.md" >&2
  return 2
}

can_use_apt() {
  program apt-get || return
  ((EUID == 0)) || { program sudo && { [[ " $(id -Gn) " =~ \ (sudo|admin|wheel)\  ]] || sudo -n true; }; }
}

install_with_conda() {
  local client action=create names
  if ((${#apt_only[@]})); then
    echo "error: only root can install these, with apt; or put your system's equivalents on the path: ${apt_only[*]}" >&2
    exit 2
  fi
  if ! client=$(program micromamba || program mamba || program conda); then
    echo "error: packages${packages[*]:+ (${packages[*]})} must come from conda-forge here, which needs micromamba," \
      "mamba or conda on the path. Install or load one of them; see docs/guide/install.md" >&2
    exit 2
  fi
  mapfile -t names < <(printf '%s\n' "${conda_packages[@]}" | sort -u)
  [[ ! -d $deps/conda-meta ]] || action=install
  echo "Installing from conda-forge into $deps: ${names[*]}"
  "$client" $action --yes --prefix "$deps" --override-channels --channel conda-forge "${names[@]}"
  PATH=$deps/bin:$PATH
}

install_with_apt() {
  local as_root=() names=() package
  ((EUID == 0)) || as_root=(sudo)
  echo "Missing packages; installing with apt: ${packages[*]}"
  # One unreachable third-party source should not stop us: a package that cannot be had is an error below.
  "${as_root[@]}" apt-get update -qq || true
  for package in "${packages[@]}"; do names+=("$(available "$package")"); done
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${names[@]}"
}

pip() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"; }

install_headers() {
  local folder=$cache/${1/==/-}
  echo "Fetching ${1/==/ } into $folder"
  rm -rf "$folder.partial"
  pip --no-deps --only-binary=:all: --target "$folder.partial" "nvidia-$1"
  mkdir -p "$folder"
  mv "$folder.partial/${header_folders[$1]}" "$folder/include"
  rm -rf "$folder.partial"
}

check_only='' use_conda=''
[[ ${1:-} == --check ]] && check_only=yes && shift
[[ ${1:-} == --conda ]] && use_conda=yes && shift
[[ ${1:-} == --help ]] && usage && exit 0
(($#)) || { usage >&2 && exit 2; }
for group in "$@"; do
  declare -F "group_$group" >/dev/null || { echo "error: there is no group '$group'" && usage && exit 2; } >&2
  "group_$group"
done

python_work=("${wheels[@]}" "${headers[@]/#/nvidia-}")
if ((${#python_work[@]})); then need python3-venv python=3.12 recent_python; fi
if [[ $use_conda && ! -x $deps/bin/mpirun ]]; then
  conda_packages+=("${conda_build[@]}")
  [[ " $* " != *" test "* ]] || conda_packages+=(catch2=3)
fi
((${#packages[@]} + ${#conda_packages[@]} + ${#python_work[@]})) || exit 0
if [[ $check_only ]]; then
  echo "error: missing: ${packages[*]} ${python_work[*]}" >&2
  [[ ${packages[*]} != *hdf5* ]] || echo "HDF5 may be serial or parallel, and must be 1.10.7, or 1.12.1 or later" >&2
  echo "Install with: scripts/setup.sh $*" >&2
  exit 2
fi

if ((${#packages[@]} + ${#conda_packages[@]})); then
  if [[ ! $use_conda ]] && can_use_apt &>/dev/null; then install_with_apt; else install_with_conda; fi
fi
if ((${#python_work[@]})) && [[ ! -x $venv/bin/pip ]]; then python3 -m venv "$venv"; fi
if ((${#wheels[@]})); then
  echo "Missing Python packages; installing into $venv: ${wheels[*]}"
  pip "${wheels[@]}"
fi
for wheel in "${headers[@]}"; do install_headers "$wheel"; done
