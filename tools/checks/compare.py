"""Checks that deeppipe computes DeepNet, against torchscale on the same weights.

For each case it compares the raw gradients of step 1, the losses of ten AdamW steps, and the scores
of the trained model, in fp32, through an interleaved pipeline of three ranks. An encoder-only model
gives no scores.
"""

import argparse
import dataclasses
import json
import math
import random
import re
import string
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import peer
import sentencepiece
import torch
from safetensors.torch import load_file
from toy_corpus import toy_pairs, write_pairs

RANKS = 3
STEPS = 10
PAIRS = 24
SLICE_PIECES = 8192
# Relative to the tensor's norm; in nats a token; and in nats a sentence.
TOLERANCES = {"gradient": 1e-3, "loss": 2e-4, "score": 3e-5}
# A key bias has no true gradient, so its own is held against this share of the whole norm.
KEY_BIAS_SHARE = 1e-3


@dataclasses.dataclass(frozen=True)
class Model:
    encoder_layers: int = 7
    decoder_layers: int = 9
    hidden: int = 32
    ffn: int = 48
    heads: int = 4
    norm: str = "deepnorm"
    activation: str = "relu"
    share_embeddings: bool = True
    dropout: float = 0.0
    start: str = "paper"


@dataclasses.dataclass(frozen=True)
class Optimizer:
    lr: float = 2e-3
    warmup_steps: int = 0
    schedule: str = "constant"
    beta1: float = 0.9
    beta2: float = 0.98
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    depth_scaled_lr: bool = True

    def rate(self, step: int) -> float:
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decays = self.schedule == "inverse_sqrt"
        return self.lr * (math.sqrt(self.warmup_steps / step) if decays else 1)


@dataclasses.dataclass(frozen=True)
class Case:
    model: Model
    optimizer: Optimizer
    label_smoothing: float = 0.1
    slices: int = 1  # Of the head. With several, the last stages share them.

    def layout(self) -> list[str]:
        keys = ["pipeline.schedule=interleaved", "pipeline.chunks=2", "runtime.threads=1"]
        return keys if self.slices == 1 else [*keys, "pipeline.partition=0,2,2,0,0,0"]

    def overrides(self) -> list[str]:
        keys = [
            f"{section}.{key}={str(value).lower()}"
            for section in ("model", "optimizer")
            for key, value in dataclasses.asdict(getattr(self, section)).items()
        ]
        return [*keys, f"train.label_smoothing={self.label_smoothing}"]


EVERYTHING = Optimizer(warmup_steps=3, schedule="inverse_sqrt", weight_decay=0.5, clip_norm=0.5)
CASES = {
    "deepnorm": Case(Model(), EVERYTHING),
    "neutral_start": Case(Model(start="neutral"), EVERYTHING),
    "plain_adam": Case(Model(), Optimizer(depth_scaled_lr=False), label_smoothing=0.0),
    "gelu_separate": Case(Model(activation="gelu", share_embeddings=False), EVERYTHING),
    "pre_ln": Case(Model(norm="pre_ln"), EVERYTHING),
    # Any deeper, its attention collapses, and fp32 rounding swamps some gradients on both sides.
    "post_ln": Case(Model(encoder_layers=3, decoder_layers=4, norm="post_ln"), EVERYTHING),
    "split_head": Case(Model(encoder_layers=2, decoder_layers=2), EVERYTHING, slices=3),
    "decoder_only": Case(Model(encoder_layers=0, decoder_layers=13), EVERYTHING),
    "encoder_only": Case(Model(encoder_layers=11, decoder_layers=0), EVERYTHING),
}
# All the pairs fit in one step, so both sides see the same batch without sharing an order.
BATCH = ["train.microbatches=8", "train.microbatch_tokens=96", "train.precision=fp32"]


class Ours:
    """deeppipe's side of one case, in a folder of its own."""

    def __init__(self, binary: Path, folder: Path, case: Case) -> None:
        self.binary, self.folder, self.case = binary, folder, case
        self.parallel = case.model.encoder_layers > 0 and case.model.decoder_layers > 0
        self.text = toy_pairs(PAIRS, random.Random(1))
        write_pairs(self.text, folder / "text")
        langs = "de-en" if self.parallel else "en"
        vocabulary = self.learn_large_vocabulary() if case.slices > 1 else "--vocab_size=90"
        self.run(1, "prepare", "--train=text", f"--langs={langs}", vocabulary, "--out=data")

    def learn_large_vocabulary(self) -> str:
        """Returns the flag that uses it. Most of its pieces are from random words."""
        draw = random.Random(1)
        words = ["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(20000)]
        lines = [" ".join(draw.choices(words, k=10)) for _ in range(9000)]
        lines += [side for pair in self.text for side in pair]
        (self.folder / "words.en").write_text("\n".join(lines))
        size = f"--vocab_size={SLICE_PIECES * (self.case.slices - 1) + 100}"
        self.run(1, "prepare", "--train=words", "--langs=en", size, "--out=words")
        return "--spm=words/spm.model"

    def run(self, ranks: int, *arguments: str) -> str:
        launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
        return self.output([*launcher, str(self.binary), *arguments])

    def output(self, command: list[str]) -> str:
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
        return result.stdout

    def settings(self, steps: int) -> list[str]:
        return [*self.case.overrides(), *self.case.layout(), *BATCH, f"train.steps={steps}"]

    def train(self, steps: int, *flags: str) -> None:
        self.run(RANKS, "train", "--data=data", "--out=run", *flags, *self.settings(steps))

    def export(self, name: str) -> peer.Peer:
        self.run(1, "export", "--model=run", f"--out={name}")
        return peer.load(self.folder / name)

    def batches(self, eos_id: int) -> list[peer.Batch]:
        """One for each step."""
        if self.case.model.decoder_layers == 0:
            printer = self.binary.parent / "tools/print_masks"
            steps = self.output([str(printer), "data", *self.settings(STEPS)]).splitlines()
            return [peer.make_masked_batch(json.loads(step)) for step in steps]
        pieces = sentencepiece.SentencePieceProcessor(str(self.folder / "data/spm.model"))
        pairs = [
            ([*pieces.encode(de), eos_id] if self.parallel else [], [*pieces.encode(en), eos_id])
            for de, en in self.text
        ]
        return [peer.make_batch(pairs, eos_id)] * STEPS

    def losses(self) -> list[float]:
        lines = (self.folder / "run/metrics.jsonl").read_text(encoding="utf-8").splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def scores(self) -> list[float]:
        source = ["--src=text.de"] if self.parallel else []
        output = self.run(
            RANKS, "score", "--model=run", *source, "--tgt=text.en", *self.case.layout()
        )
        return [float(line.split("\t")[0]) for line in output.splitlines()]


def gradient_errors(model: peer.Peer, ours: dict[str, torch.Tensor]) -> Iterator[float]:
    named = model.named_parameters(remove_duplicate=False)
    theirs = {name: p.grad for name, p in named if p.grad is not None}
    if ours.keys() != theirs.keys():
        sys.exit(f"only one side has a gradient for {sorted(ours.keys() ^ theirs.keys())}")
    whole = math.hypot(*(float(gradient.norm()) for gradient in theirs.values()))
    for name, gradient in theirs.items():
        if name.endswith("k_proj.bias"):
            yield float(ours[name].norm()) / (KEY_BIAS_SHARE * whole)
        else:
            yield float((ours[name] - gradient).norm() / gradient.norm())


def rate_scale(name: str, case: Case) -> float:
    """The depth-scaled rate, as the manual gives it."""
    if not case.optimizer.depth_scaled_lr or ".layers." not in name or re.search("[qk]_proj", name):
        return 1.0
    powers = {"deepnorm": (1, 0.5), "pre_ln": (1, 1), "post_ln": (1, 1)}
    stream, branch = powers[case.model.norm]
    on_stream = re.search(r"layer_norm|(out_proj|fc2)\.bias", name)
    layers = case.model.encoder_layers if name.startswith("encoder.") else case.model.decoder_layers
    return math.pow(min(1.0, 6 / layers), stream if on_stream else branch)


def peer_losses(model: peer.Peer, batches: list[peer.Batch], case: Case) -> Iterator[float]:
    settings = case.optimizer
    optimizer = torch.optim.AdamW(
        [{"params": [p], "scale": rate_scale(n, case)} for n, p in model.named_parameters()],
        betas=(settings.beta1, settings.beta2),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
    )
    for step, batch in enumerate(batches, start=1):
        optimizer.zero_grad()
        loss = model.loss(batch, case.label_smoothing)
        torch.autograd.backward(loss)
        if settings.clip_norm > 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = settings.rate(step) * group["scale"]
        optimizer.step()
        yield loss.item()


def compare(ours: Ours) -> dict[str, list[float]]:
    """Every error of each kind, in the units of TOLERANCES."""
    ours.train(0)
    model = ours.export("initial")
    batches = ours.batches(model.shape.eos_id)
    ours.train(1, "--gradients=gradients.safetensors")
    torch.autograd.backward(model.loss(batches[0], ours.case.label_smoothing))
    gradients = list(gradient_errors(model, load_file(ours.folder / "gradients.safetensors")))
    ours.train(STEPS)
    losses = zip(ours.losses(), peer_losses(model, batches, ours.case), strict=True)
    errors = {"gradient": gradients, "loss": [abs(a - b) for a, b in losses]}
    if ours.case.model.decoder_layers > 0:
        theirs = ours.export("trained").scores(batches[0]).tolist()
        errors["score"] = [abs(a - b) for a, b in zip(ours.scores(), theirs, strict=True)]
    return errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deeppipe", type=Path, default=Path("build/deeppipe"))
    parser.add_argument("--case", action="append", choices=CASES, help="default: all of them")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'largest error':<16}" + "".join(f"{kind:>10}" for kind in TOLERANCES))
    agreed = True
    for name in arguments.case or CASES:
        with tempfile.TemporaryDirectory() as folder:
            errors = compare(Ours(arguments.deeppipe.resolve(), Path(folder), CASES[name]))
        within = all(error <= TOLERANCES[kind] for kind in errors for error in errors[kind])
        figures = "".join(f"{max(errors[kind]):>10.1e}" for kind in errors)
        print(f"{name:<16}{figures}{'' if within else '  MISMATCH'}", flush=True)
        agreed = agreed and within
    print(f"{'allowed':<16}" + "".join(f"{limit:>10.0e}" for limit in TOLERANCES.values()))
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
