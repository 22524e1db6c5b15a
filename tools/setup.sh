#!/usr/bin/env bash
# Installs what is missing of deeppipe's dependencies, through apt. Without apt, it lists them.
# Usage: tools/setup.sh [lint | cluster | fuzz | bundle | systems]    Each adds what those checks use.
set -euo pipefail

missing=()

# need PACKAGE COMMAND...: the package is missing if the command fails. Asking the machine, and not
# dpkg, also accepts what came from a cluster's modules or from conda.
need() { "${@:2}" >/dev/null 2>&1 || missing+=("$1"); }

has_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | "${2:-${CXX:-c++}}" -E -x c++ -
}

has_libfuzzer() { compgen -G "$(clang++ --print-runtime-dir)/libclang_rt.fuzzer*"; }

need g++ command -v "${CXX:-c++}"
need cmake command -v cmake
need ninja-build command -v ninja
need pkg-config command -v pkg-config
need python3 command -v python3
need openmpi-bin command -v mpirun
need libopenmpi-dev has_header mpi.h mpicxx
need protobuf-compiler command -v protoc
need libprotobuf-dev pkg-config --exists protobuf
need libgflags-dev pkg-config --exists gflags
need libgoogle-glog-dev has_header glog/logging.h
need libfmt-dev pkg-config --exists fmt
need libhwy-dev pkg-config --exists libhwy
need libsentencepiece-dev pkg-config --exists sentencepiece
need libutf8proc-dev pkg-config --exists libutf8proc
need zlib1g-dev pkg-config --exists zlib
need libzstd-dev pkg-config --exists libzstd
need libgtest-dev pkg-config --exists gtest
need libgmock-dev pkg-config --exists gmock
need libdnnl-dev has_header oneapi/dnnl/dnnl.hpp
need nlohmann-json3-dev has_header nlohmann/json.hpp
if [[ ${1:-} == lint ]]; then
  need git command -v git
  need clang-format command -v clang-format
  need clang-tidy command -v clang-tidy
  # clang-tidy reads the sanitizers' headers for the CUDA doubles.
  need libclang-rt-dev compgen -G "/usr/lib/llvm-*/lib/clang/*/include/sanitizer"
  need shellcheck command -v shellcheck
  need python3-venv python3 -c 'import ensurepip'
elif [[ ${1:-} == cluster ]]; then
  PATH=$PATH:/usr/sbin
  need slurmctld command -v slurmctld
  need slurmd command -v slurmd
  need slurm-client command -v sbatch
  need munge command -v munged
  need iproute2 command -v ip
elif [[ ${1:-} == fuzz ]]; then
  need clang command -v clang++
  need libclang-rt-dev has_libfuzzer
elif [[ ${1:-} == bundle ]]; then
  need patchelf command -v patchelf
elif [[ ${1:-} == systems ]]; then
  need debootstrap command -v debootstrap
fi

as_root=()
((EUID == 0)) || as_root=(sudo)
((EUID == 0 || ${#missing[@]} > 0)) || exit 0
if ! command -v apt-get >/dev/null || ! "${as_root[@]}" true; then
  ((${#missing[@]} > 0)) || exit 0
  echo "deeppipe needs these Debian packages, or their equivalents, and cannot install them here:" >&2
  printf '  %s\n' "${missing[@]}" >&2
  echo "docs/install.md shows how to build without root." >&2
  exit 1
fi

# The build can do without these, so they alone are no reason to call sudo.
# cpack finds a .deb's dependencies with these.
need dpkg-dev command -v dpkg-shlibdeps
need file command -v file
((${#missing[@]} > 0)) || exit 0

echo "Installing ${missing[*]}" >&2
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq
  -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3)
# One unreachable source fails the update, though the others may have all that we need.
"${apt[@]}" update >&2 || true
"${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2
