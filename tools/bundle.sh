#!/usr/bin/env bash
# Packs deeppipe, its GPU tests and Open MPI into an archive that runs from any folder, on a machine
# with nothing but glibc, NVIDIA's driver, cuBLASLt and NCCL. Its `verdict` tests that machine.
# Usage: tools/bundle.sh [BUILD]    Without a built folder BUILD, it builds build/ first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
  echo "tools/bundle.sh: $1" >&2
  exit 1
}

tools/setup.sh bundle
build=${1:-build}
[[ -n ${1:-} ]] || tools/build.sh
grep -q '^NCCL_INCLUDE_DIR:PATH=/' "$build/CMakeCache.txt" ||
  fail "$build has no CUDA or no NCCL; put nvcc on PATH, install nccl.h and build again"
[[ -n ${1:-} ]] || tools/build.sh gpu_test
command -v orted >/dev/null || fail "it packs Debian's or Ubuntu's Open MPI 4, which is missing"

name=deeppipe-gpu
root=$build/$name
rm -rf "$root"
mkdir -p "$root"/{bin,lib,libexec,share/tools}
cp "$build/deeppipe" "$build/tests/cuda/gpu_test" "$(command -v orterun)" "$(command -v orted)" \
  "$root/libexec"

# Open MPI's and PMIx's plugins, without those that need a network card's or a scheduler's
# libraries. NCCL moves the GPUs' data, so MPI needs only shared memory and TCP.
ompi_path() { ompi_info --parsable --path "$1" | cut -d: -f3; }
pmix_plugins=$(dirname "$(readlink -f "$(ldd "$(ompi_path pkglibdir)"/mca_pmix_ext*.so |
  awk '/libpmix/ {print $3}')")")/pmix
cp -rL "$(ompi_path pkglibdir)" "$root/lib/openmpi"
cp -rL "$pmix_plugins" "$root/lib/pmix"
rm -f "$root"/lib/openmpi/mca_{*_ucx,*_ofi,*_psm*,*_openib,*_usnic,*_uct,mtl_*,pml_cm}.so \
  "$root"/lib/openmpi/mca_{io,fs,fbtl,fcoll,sharedfp,spml,scoll,sshmem,atomic,memheap}_*.so \
  "$root"/lib/openmpi/*monitoring*.so "$root"/lib/openmpi/libompi_dbg_msgq.so
cp -rL "$(ompi_path pkgdatadir)" "$root/share/openmpi"

# Every library that they need but glibc's own, which must match the machine's loader.
glibc='/(ld-linux[^/]*|lib(c|m|dl|rt|pthread|util|resolv|mvec))\.so'
find "$root/libexec" "$root/lib" -type f -exec ldd {} + | awk '$2 == "=>" {print $3}' | sort -u |
  grep -Ev "$glibc" | xargs cp -L -t "$root/lib"
chmod -R u+w "$root"
strip "$root"/libexec/{deeppipe,gpu_test}
# shellcheck disable=SC2016 # The loader expands it.
find "$root/libexec" "$root/lib" -type f -exec patchelf --set-rpath '$ORIGIN/../lib:$ORIGIN/..' {} +

cp tools/bundle_entry.sh "$root/libexec/entry"
ln -s libexec/entry "$root/verdict"
for program in deeppipe mpirun orted; do ln -s ../libexec/entry "$root/bin/$program"; done
cp -r tools/deepnet tools/peer.py tools/benchmarks/{gpu_peer,peer_training,plain_peer,plain_batches}.py \
  tools/benchmarks/{language_model,timed_peer}.py "$root/share/tools"
cp docs/gpu.md "$root/README.md"
# A GPU machine often has PyTorch and seldom torchscale, which is small and all Python.
for package in "${DEEPPIPE_VENV:-.venv}"/lib/python3*/site-packages/torchscale*; do
  [[ ! -d $package ]] || cp -r "$package" "$root/share/tools"
done

archive=$build/$name.tar.gz
tar -C "$build" --owner=0 --group=0 --exclude=__pycache__ -czf "$archive" "$name"
rm -rf "$root"
bytes=$(stat -c %s "$archive")
((bytes < 40000000)) || fail "$archive has $bytes bytes, and must stay under 40 MB"
echo "$archive ($((bytes / 1000000)) MB): unpack it anywhere and run $name/verdict"
