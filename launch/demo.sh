#!/usr/bin/env bash
# Builds deeppipe, teaches a 1,000-layer DeepNet to translate on two ranks, and shows what it learnt.
# It exits with 1 if the model has not learnt. Each run gets a new folder under runs/demo/.
# Usage: launch/demo.sh [KEY=VALUE...]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

heading() { printf '\n== %s\n' "$1"; }
mpirun=(mpirun -n 2 --oversubscribe --bind-to none)
((EUID != 0)) || mpirun+=(--allow-run-as-root)

heading "Building"
tools/build.sh
# shellcheck source=launch/mpi_env.sh
source launch/mpi_env.sh

number=1
while [[ -e runs/demo/run$number ]]; do number=$((number + 1)); done
demo=runs/demo/run$number
train=("${mpirun[@]}" build/deeppipe train --config=examples/demo.txtpb "--data=$demo/data" "$@")
trial=$(mktemp -d)
trap 'rm -rf "$trial"' EXIT
quietly() { "$@" >"$trial/log" 2>&1 || { cat "$trial/log" >&2 && exit 2; }; }

heading "Preparing German-English text"
python3 launch/demo/corpus.py $demo/text
quietly build/deeppipe prepare --train=$demo/text/train --valid=$demo/text/valid --langs=de-en \
  --vocab_size=600 --out=$demo/data

heading "Timing a few steps"
quietly "${train[@]}" --out="$trial/run" train.steps=8 train.save=false train.validate_every=0
python3 launch/demo/report.py forecast "$trial/run" examples/demo.txtpb "$@"

heading "Training"
"${train[@]}" --out=$demo/model

heading "What it learnt"
build/deeppipe translate --model=$demo/model --input=$demo/text/valid.de --beam=1 >$demo/valid.out
python3 launch/demo/report.py verdict $demo
cat <<EOF

Next, from $PWD, give it a sentence of your own, in the words of $demo/text:
  echo "Der Koch will im Wald drei rote Hüte verstecken." | build/deeppipe translate --model=$demo/model
EOF
