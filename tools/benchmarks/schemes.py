"""Times each residual scheme on a deep Llama, beside Pre-LN, `plan` and compiled PyTorch.

The programs take turns on the same cores. deeppipe has a rank for each core, and PyTorch a thread.
The last column is simulated, for 1,000 layers at 1024/2816/16 on 64 H100s.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from deepnet.deepnet_layers import Stack, position_vectors
from timed_peer import bf16_slowdown, keep_freed_memory
from torch import Tensor, nn
from torch.nn import functional

CORES = len(os.sched_getaffinity(0))
NORMS = ("pre_ln", "deepnorm", "sandwich", "keel", "ihc", "mhc", "attn_res")
MODEL = {"block": "llama", "encoder_layers": 0, "decoder_layers": 200, "dropout": 0}
MODEL |= {"hidden": 128, "ffn": 352, "heads": 2, "kv_heads": 2, "vocab_size": 2000}
WINDOW, WINDOWS = 256, 16
LARGE = ["model.decoder_layers=1000", "model.hidden=1024", "model.ffn=2816", "model.heads=16"]
LARGE += ["model.kv_heads=16", "model.vocab_size=49152", "train.sequence_tokens=2048"]
LARGE += ["train.microbatch_tokens=2048", "train.microbatches=256"]


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def compiled_peer(norm: str, windows_at_once: int) -> Callable[[], float]:
    """Gives a function that takes a step, and returns its seconds."""
    usual = {"norm_eps": 1e-5, "qk_norm": False, "rotary_base": 1e4}
    config = types.SimpleNamespace(norm=norm, streams=4, residual_blocks=8, **usual, **MODEL)
    stack = Stack(config, True, torch.tensor(2.0 * config.decoder_layers))
    nn.init.normal_(stack.embed_tokens.weight, std=config.hidden**-0.5)
    torch.compiler.reset()
    for layer in stack.layers:
        # A growing list of sources would have a whole layer compiled once for each length.
        for module in layer.children() if norm == "attn_res" else [layer]:
            if any(True for _ in module.parameters()):
                module.compile(dynamic=False)
    optimizer = torch.optim.AdamW(stack.parameters(), 1e-5, fused=True)
    positions = position_vectors(torch.arange(WINDOW), config)
    bf16 = bf16_slowdown() < 1

    def step(windows: int = WINDOWS) -> float:
        start = time.perf_counter()
        tokens = torch.randint(config.vocab_size, (windows, WINDOW + 1))
        for ids in torch.split(tokens, windows_at_once):
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                logits = stack.run(ids[:, :-1], positions, attend) @ stack.embed_tokens.weight.T
                loss: Any = functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    step(windows_at_once)
    return step


def keys_of(norm: str) -> list[str]:
    keys = [f"model.{key}={value}" for key, value in {**MODEL, "norm": norm}.items()]
    keys += [f"train.sequence_tokens={WINDOW}", f"train.microbatch_tokens={WINDOW}"]
    return [*keys, f"train.microbatches={WINDOWS}", "train.save=false", "train.steps=4"]


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    return done.stdout


def train(deeppipe: str, norm: str) -> tuple[float, float]:
    """The seconds of a step, and the bytes of the fullest rank."""
    with tempfile.TemporaryDirectory() as run:
        flags = ["--data=synthetic", f"--out={run}", *keys_of(norm)]
        output_of("mpirun", "-n", str(CORES), deeppipe, "train", *flags)
        lines = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
    return statistics.median(line["step_seconds"] for line in lines[1:]), lines[-1]["memory_bytes"]


def plan(deeppipe: str, norm: str, *flags: str) -> Any:
    return json.loads(output_of(deeppipe, "plan", "--json", *keys_of(norm), *flags))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("norms", nargs="*", default=NORMS)
    parser.add_argument("--deeppipe", default="build/deeppipe")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer_windows", type=int, default=16, help="at once; 0 is no peer")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(CORES)
    torch.set_flush_denormal(True)
    torch._dynamo.config.recompile_limit = 64
    print("| Norm | Of Pre-LN | Of PyTorch | GiB | Planned time | Planned memory | Bubble | Step |")
    for norm in options.norms:
        has_peer = options.peer_windows > 0 and norm != "deepnorm"
        peer = compiled_peer(norm, options.peer_windows) if has_peer else lambda: float("nan")
        rounds = []
        for _ in range(options.runs):
            seconds, memory = train(options.deeppipe, norm)
            usual = seconds if norm == "pre_ln" else train(options.deeppipe, "pre_ln")[0]
            planned = plan(options.deeppipe, norm, f"--ranks={CORES}")
            ratios = usual / seconds, peer() / seconds, planned["step_seconds"] / seconds
            rounds.append(
                (*ratios[:2], memory / 2**30, ratios[2], max(planned["peak_bytes"]) / memory)
            )
        cells = [f"{statistics.median(column):.2f}" for column in zip(*rounds, strict=True)]
        large = plan(
            options.deeppipe, norm, "--cluster=examples/clusters/h100.txtpb", "--ranks=64", *LARGE
        )
        cells += [f"{large['bubble']:.0%}", f"{large['step_seconds']:.2f} s"]
        print(f"| {norm} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
