#!/usr/bin/env bash
# Fuzzes the readers of users' files with libFuzzer, under ASan and UBSan.
# Usage: tests/fuzz/run.sh SECONDS [READER...]    Inputs and findings are kept in build/fuzz/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

seconds=${1:?give the seconds for each reader}
readers=("${@:2}")
((${#readers[@]} > 0)) ||
  readers=(corpus corpus_file documents tokens windows ids llama checkpoint safetensors json overrides plan)
tools/setup.sh fuzz
tools/build.sh

# These are instrumented, and take the place of their plain objects in the build's libraries.
sources=(tests/fuzz/{fuzzer,readers}.cc data/{text,corpus_file,model_input}.cc
  data/documents/{byte_reader,text_reader,token_reader,number_file,windows}.cc store/transformers/llama.cc
  data/prepare/{pair_reader,table,cell_survey}.cc
  runtime/io/{text_proto,nearest}.cc engine/input.cc store/{checkpoint,export_format,safetensors}.cc
  parallel/schedule/plan_file.cc parallel/plan/{validate_order,pipeline,lowering}.cc)
sanitizers=(-fsanitize=address -fsanitize=undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
mkdir -p build/fuzz
{
  echo "rule compile"
  echo "  command = clang++ -std=c++20 -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS" \
    "${sanitizers[*]} -fsanitize=fuzzer-no-link -I../.. -isystem ../generated" \
    "-MD -MF \$out.d -c \$in -o \$out"
  echo "  depfile = \$out.d"
  for source in "${sources[@]}"; do echo "build $source.o: compile ../../$source"; done
} >build/fuzz/build.ninja
ninja -C build/fuzz -j "${DEEPPIPE_JOBS:-$(nproc)}"
objects=("${sources[@]/#/build/fuzz/}")
read -ra libraries <<<"$(pkg-config --libs protobuf libglog fmt libutf8proc zlib libzstd sentencepiece)"
clang++ "${sanitizers[@]}" -fsanitize=fuzzer -o build/fuzz/fuzzer "${objects[@]/%/.o}" \
  build/{engine,store,data,model,parallel,runtime,proto}/libdeeppipe_*.a "${libraries[@]}"

for reader in "${readers[@]}"; do
  inputs=build/fuzz/inputs/$reader
  mkdir -p "$inputs"
  # A folder in memory spares the disk a sync for each input.
  TMPDIR=/dev/shm FUZZ_READER=$reader FUZZ_INPUTS=$inputs build/fuzz/fuzzer "$inputs" \
    -max_total_time="$seconds" -timeout=10 -rss_limit_mb=1024 -verbosity=0 -print_funcs=0 \
    -print_final_stats=1 -artifact_prefix="build/fuzz/$reader-"
done
