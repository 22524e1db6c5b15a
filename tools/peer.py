"""DeepNet built from torchscale, its authors' code: the peer that we check and time against."""

import dataclasses
import importlib
import json
import math
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

# torchscale imports these for sharding and drop-path, which stay off, and pins old versions.
UNUSED_IMPORTS = {
    "fairscale.nn": ["checkpoint_wrapper", "wrap"],
    "timm.models.layers": ["drop_path"],
}
NORMS = ("deepnorm", "post_ln", "post_ln_init", "pre_ln")
IGNORED = -100
FIRST_POSITION = 2

# The token ids of a source and a target, each with its end of sentence.
Pair = tuple[Sequence[int], Sequence[int]]


def _torchscale(module: str) -> Any:
    for name, attributes in UNUSED_IMPORTS.items():
        stub = sys.modules.setdefault(name, types.ModuleType(name))
        for attribute in attributes:
            vars(stub).setdefault(attribute, None)
    return importlib.import_module(f"torchscale.architecture.{module}")


@dataclasses.dataclass(frozen=True)
class Shape:
    """The keys of an exported config.json that define a model."""

    encoder_layers: int
    decoder_layers: int
    hidden: int
    ffn: int
    heads: int
    vocab_size: int = 8000
    norm: str = "deepnorm"
    activation: str = "relu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    share_embeddings: bool = True
    eos_id: int = 2
    longest_side: int = 0  # Of the training examples.


@dataclasses.dataclass(frozen=True)
class Batch:
    """Padded pairs, each tensor [pairs, length]. Padding in `target` is IGNORED."""

    source: Tensor
    source_padding: Tensor
    decoder_input: Tensor
    target: Tensor
    target_tokens: int


def pad(rows: list[list[int]], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows], dtype=torch.long)


def make_batch(pairs: Sequence[Pair], eos_id: int = 2) -> Batch:
    """Pads pairs. A decoder-only model's sources are empty."""
    source = pad([list(source) for source, _ in pairs], IGNORED)
    return Batch(
        source=source.clamp(min=0),
        source_padding=source == IGNORED,
        decoder_input=pad([[eos_id, *target[:-1]] for _, target in pairs], 0),
        target=pad([list(target) for _, target in pairs], IGNORED),
        target_tokens=sum(len(target) for _, target in pairs),
    )


def make_masked_batch(sentences: Sequence[Pair]) -> Batch:
    """Pads an encoder-only model's inputs and targets. A negative target is not predicted."""
    batch = make_batch(sentences)
    target = batch.target.masked_fill(batch.target < 0, IGNORED)
    return dataclasses.replace(batch, target=target, target_tokens=int((target >= 0).sum()))


class Sinusoids(nn.Module):
    """Positions as all sines and then all cosines."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        half = hidden // 2
        steps = torch.arange(half, dtype=torch.float64)
        self.frequencies = torch.exp(-steps * math.log(10000) / (half - 1))

    def forward(self, tokens: Tensor, **_: Any) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device) + FIRST_POSITION
        angles = torch.outer(positions, self.frequencies)
        return torch.cat([angles.sin(), angles.cos()], dim=1).float().unsqueeze(0)


def _config(shape: Shape) -> Any:
    if shape.norm not in NORMS:
        raise ValueError(f"the peer needs one of the norms {', '.join(NORMS)}")
    per_stack = {
        "embed_dim": shape.hidden,
        "ffn_embed_dim": shape.ffn,
        "attention_heads": shape.heads,
        "normalize_before": shape.norm == "pre_ln",
    }
    return _torchscale("config").EncoderDecoderConfig(
        **{f"{stack}_{k}": v for stack in ("encoder", "decoder") for k, v in per_stack.items()},
        encoder_layers=shape.encoder_layers,
        decoder_layers=shape.decoder_layers,
        deepnorm=shape.norm == "deepnorm",
        subln=False,
        activation_fn=shape.activation,
        dropout=shape.dropout,
        attention_dropout=shape.attention_dropout,
        no_scale_embedding=False,
    )


class Peer(nn.Module):
    """A model of one stack or two, whose parameters have our exported names.

    It computes DeepNorm's alpha by torchscale's own formulas.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        config = _config(shape)

        def table() -> nn.Embedding:
            embedding = nn.Embedding(shape.vocab_size, shape.hidden)
            nn.init.normal_(embedding.weight, std=shape.hidden**-0.5)
            return embedding

        target = table()
        source = target if shape.share_embeddings else table()
        output = nn.Linear(shape.hidden, shape.vocab_size, bias=False)
        output.weight = (target if shape.share_embeddings else table()).weight
        positions = Sinusoids(shape.hidden)
        both = shape.encoder_layers > 0 and shape.decoder_layers > 0
        self.encoder: Any = None
        self.decoder: Any = None
        if shape.encoder_layers > 0:
            self.encoder = _torchscale("encoder").Encoder(
                config, source, positions, None if both else output, is_encoder_decoder=both
            )
        if shape.decoder_layers > 0:
            self.decoder = _torchscale("decoder").Decoder(
                config, target, positions, output, is_encoder_decoder=both
            )

    def forward(self, batch: Batch) -> Tensor:
        """The logits, [pairs, length, vocabulary]."""
        memory: Any = None
        if self.encoder is not None:
            memory = self.encoder(batch.source, encoder_padding_mask=batch.source_padding)
        logits: Tensor = (
            memory["encoder_out"]
            if self.decoder is None
            else self.decoder(batch.decoder_input, encoder_out=memory)[0]
        )
        return logits

    def loss(self, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
        """Nats per target token."""
        return functional.cross_entropy(
            self(batch).flatten(0, 1).float(),
            batch.target.flatten(),
            ignore_index=IGNORED,
            label_smoothing=label_smoothing,
        )

    @torch.no_grad()
    def scores(self, batch: Batch) -> Tensor:
        """Each target's total log-probability."""
        logits = self(batch).double().transpose(1, 2)
        losses = functional.cross_entropy(
            logits, batch.target, ignore_index=IGNORED, reduction="none"
        )
        return -losses.sum(dim=1)


def load(folder: Path) -> Peer:
    """The model that `deeppipe export` wrote to `folder`, with dropout off until `.train()`."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    keys = {field.name for field in dataclasses.fields(Shape)}
    peer = Peer(Shape(**{key: value for key, value in config.items() if key in keys}))
    peer.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    return peer.eval()
