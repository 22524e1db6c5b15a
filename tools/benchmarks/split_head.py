"""Times a model whose vocabulary head is most of its work, on one rank and on two.

Each rank has one thread. The runs alternate, and each figure is a median over them.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

KEYS = """model.encoder_layers=2 model.decoder_layers=2 model.hidden=128 model.ffn=512
    model.heads=4 model.vocab_size=128000 train.steps=4 runtime.device=cpu runtime.threads=1"""


def run(deeppipe: str, ranks: int) -> tuple[float, str]:
    """Returns the seconds of a step after the first, and a digest of the trained weights."""
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        train = [*launcher, deeppipe, "train", "--data=synthetic", f"--out={folder}/run"]
        export = [deeppipe, "export", f"--model={folder}/run", f"--out={folder}/export"]
        for command in (train + KEYS.split(), export):
            subprocess.run(command, check=True, capture_output=True)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()[1:]
        digest = hashlib.sha256(Path(folder, "export/model.safetensors").read_bytes()).hexdigest()
    return statistics.median(json.loads(line)["step_seconds"] for line in lines), digest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppipe", default="build/deeppipe")
    parser.add_argument("--other", help="another build, to time on one rank beside this one")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    jobs = {"One rank": (options.deeppipe, 1), "Two ranks": (options.deeppipe, 2)}
    if options.other:
        jobs["The other build"] = (options.other, 1)
    rounds = [{name: run(*job) for name, job in jobs.items()} for _ in range(options.runs)]
    for name in jobs:
        seconds = statistics.median(one[name][0] for one in rounds)
        ratio = statistics.median(one["One rank"][0] / one[name][0] for one in rounds)
        print(f"{name}: {seconds:.2f} s a step, {ratio:.2f} times one rank's speed")
    if any(one["One rank"][1] != one["Two ranks"][1] for one in rounds):
        sys.exit("The weights of one rank and of two differ.")
    print("The weights of one rank and of two are equal, byte for byte.")


if __name__ == "__main__":
    main()
