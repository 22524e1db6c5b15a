#!/usr/bin/env bash
# Installs what is missing, and builds build/deeppipe, with CUDA when nvcc is found.
# Usage: tools/build.sh [--for-tests] [TARGET...]    DEEPPIPE_JOBS sets the number of compilers.
# With --for-tests, a new build/ compiles the kernels for one GPU, whose code the others can run.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# One compiler a core, while each can have 1.5 GiB.
count_jobs() {
  local bytes limit file jobs
  bytes=$(($(awk '/^MemAvailable:/ {print $2}' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(cat "$file" 2>/dev/null || true)
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  jobs=$(env -u OMP_NUM_THREADS nproc)
  if ((bytes / (1536 << 20) < jobs)); then jobs=$((bytes / (1536 << 20))); fi
  echo $((jobs > 0 ? jobs : 1))
}

tools/setup.sh
jobs=${DEEPPIPE_JOBS:-$(count_jobs)}
when_new=() always=(--log-level=NOTICE)
if [[ ${1:-} == --for-tests ]]; then
  when_new=(-DDEEPPIPE_ALL_GPUS=OFF)
  shift
else
  always+=(-DDEEPPIPE_ALL_GPUS=ON)
fi
if [[ -f build/build.ninja || -f build/Makefile ]]; then
  # nvcc or NCCL may have appeared since, with a module.
  cmake -S . -B build "${always[@]}" >&2
else
  # A cache without a build file is from a configuration that failed.
  rm -f build/CMakeCache.txt
  cmake -S . -B build -G Ninja "${always[@]}" "${when_new[@]}" -DDEEPPIPE_PCH=ON \
    -DDEEPPIPE_CTEST_JOBS="$jobs" >&2
fi
cmake --build build --parallel "$jobs" --target "${@:-deeppipe}" >&2
