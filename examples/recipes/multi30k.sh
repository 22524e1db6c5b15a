#!/usr/bin/env bash
# Trains on Multi30k, translates its test2016 set, and prints BLEU for each direction.
# Usage: examples/recipes/multi30k.sh en-de|six|deep TEXT OUT [KEY=VALUE...]
#   en-de  English into German.
#   six    One model between English and German, French and Czech.
#   deep   German into English, with 1,000 layers.
# TEXT has train, val and test2016, each as .en.gz, .de.gz, .fr.gz and .cs.gz. SET=val scores the
# validation set instead. Run tools/build.sh and `tools/venv.sh peer` first.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
root=$here/../..
recipe=${1:-} text=${2:-} out=${3:-}
config=multi30k.txtpb
case ${out:+$recipe} in
  en-de)
    corpus=(--langs=en-de --vocab_size=8000)
    keys=()
    directions=(en-de)
    ;;
  six)
    corpus=("--langs=en-de,en-fr,en-cs" --both_directions --vocab_size=8000)
    keys=(model.dropout=0.1 train.steps=3000 train.keep_checkpoints=3)
    directions=(en-de de-en en-fr fr-en en-cs cs-en)
    ;;
  deep)
    corpus=(--langs=de-en --vocab_size=4000)
    config=multi30k_deep.txtpb
    keys=()
    directions=(de-en)
    ;;
  *)
    echo "Usage: $0 en-de|six|deep TEXT OUT [KEY=VALUE...]" >&2
    exit 2
    ;;
esac
# shellcheck source=launch/mpi_env.sh
source "$root/launch/mpi_env.sh"
deeppipe=$root/build/deeppipe

[[ -d $out/data ]] ||
  "$deeppipe" prepare --train="$text/train" --valid="$text/val" "${corpus[@]}" --out="$out/data"
mpirun -n "${RANKS:-2}" "$deeppipe" train --config="$here/$config" --data="$out/data" \
  --out="$out/run" "${keys[@]}" "${@:4}"
# The average is over all the periodic checkpoints that the run has kept.
stored() { sed -n "s/^ *$1: //p" "$out/run/config.txtpb"; }
every=$(stored checkpoint_every) keep=$(stored keep_checkpoints)
saves=$((every > 0 ? ($(wc -l <"$out/run/metrics.jsonl") + every - 1) / every : 1))
average=$((saves > keep ? keep : saves > 0 ? saves : 1))
for direction in "${directions[@]}"; do
  from=${direction%-*} to=${direction#*-} set=${SET:-test2016}
  "$deeppipe" translate --model="$out/run" --average="$average" --to="$to" \
    --input="$text/$set.$from.gz" >"$out/$set.$direction"
  echo "== $direction, $set"
  "$root/.venv/bin/python" "$root/tools/bleu.py" "$out/$set.$direction" "$text/$set.$to.gz" --lang="$to"
done
