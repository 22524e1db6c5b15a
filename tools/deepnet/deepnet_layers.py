"""The layers of a deeppipe model in plain PyTorch, under the names that deeppipe exports.

The caller says how to attend, so the same layers serve padded and packed batches. Under autocast,
the stream stays in fp32.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .deepnet_streams import SourceMix, StreamGates

# It takes queries, keys and values, each [batch, length, heads, width]. There may be fewer heads
# of keys and values than of queries.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# Anything with deeppipe's `model` keys as attributes.
Config = Any
# By the norm, the parts that its gates have.
GATE_PARTS = {"ihc": 2, "mhc": 3}


def sinusoids(places: Tensor, hidden: int) -> Tensor:
    """The vectors of places in a sentence, counted from 0: all sines, and then all cosines."""
    half = hidden // 2
    steps = torch.arange(half, dtype=torch.float64)
    every_place = torch.arange(int(places.max()) + 1, dtype=torch.float64) + 2
    angles = torch.outer(every_place, torch.exp(-steps * math.log(10000) / (half - 1)))
    table = functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, hidden % 2))
    return table.float().to(places.device)[places]


def is_llama(config: Config) -> bool:
    return getattr(config, "block", "deepnet") == "llama"


def head_dim(config: Config) -> int:
    return int(getattr(config, "head_dim", config.hidden // config.heads))


def position_vectors(places: Tensor, config: Config) -> Tensor:
    """What a stack needs to know of each place: its sinusoids, or the angles of a rotary head."""
    if not is_llama(config):
        return sinusoids(places, config.hidden)
    width = head_dim(config)
    exponents = torch.arange(0, width, 2, device=places.device) / width
    frequencies: Tensor = 1 / config.rotary_base**exponents
    factor, window, low, high = getattr(config, "rotary_stretch", (1, 0, 0, 1))
    kept = ((window * frequencies / math.tau - low) / (high - low)).clamp(0, 1)
    stretched: Tensor = frequencies * (kept + (1 - kept) / factor)
    return places[..., None] * stretched


def rotating(attend: Attend, angles: Tensor) -> Attend:
    """Turns the queries and the keys before it attends."""
    cosines, sines = angles.cos()[..., None, :], angles.sin()[..., None, :]

    def turn(heads: Tensor) -> Tensor:
        x, y = heads.chunk(2, dim=-1)
        return torch.cat([x * cosines - y * sines, y * cosines + x * sines], -1).to(heads.dtype)

    return lambda q, k, v: attend(turn(q), turn(k), v)


def make_norm(config: Config, width: int) -> nn.Module:
    return nn.RMSNorm(width, config.norm_eps) if is_llama(config) else nn.LayerNorm(width)


def project(x: Tensor, *projections: nn.Linear) -> Any:
    """Several projections of one input, in one product."""
    weight = torch.cat([projection.weight for projection in projections])
    biases: list[Tensor] = [one.bias for one in projections if one.bias is not None]
    result = functional.linear(x, weight, torch.cat(biases) if biases else None)
    return torch.split(result, [projection.out_features for projection in projections], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: Config, reads_encoder: bool = False) -> None:
        super().__init__()
        llama = is_llama(config)
        self.width = head_dim(config)
        kv_heads = config.kv_heads if llama else config.heads
        biased = not llama or (getattr(config, "qkv_bias", False) and not reads_encoder)
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(config.hidden, heads * self.width, biased)
            for heads in (config.heads, kv_heads, kv_heads)
        )
        self.out_proj = nn.Linear(config.heads * self.width, config.hidden, not llama)
        normed = llama and config.qk_norm and not reads_encoder
        self.q_norm, self.k_norm = (
            make_norm(config, self.width) if normed else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor, attend: Attend, memory: Tensor | None = None) -> Any:
        if memory is None:
            inputs = project(x, self.q_proj, self.k_proj, self.v_proj)
        else:
            inputs = (self.q_proj(x), *project(memory, self.k_proj, self.v_proj))
        q, k, v = (torch.unflatten(tensor, -1, (-1, self.width)) for tensor in inputs)
        return self.out_proj(attend(self.q_norm(q), self.k_norm(k), v).flatten(-2))


class SwiGlu(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden, config.ffn, bias=False)
        self.up_proj = nn.Linear(config.hidden, config.ffn, bias=False)
        self.down_proj = nn.Linear(config.ffn, config.hidden, bias=False)

    def forward(self, x: Tensor) -> Any:
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(functional.silu(gate) * up)


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden, config.ffn)
        self.activation = nn.GELU() if config.activation == "gelu" else nn.ReLU()
        self.fc2 = nn.Linear(config.ffn, config.hidden)

    def forward(self, x: Tensor) -> Any:
        return self.fc2(self.activation(self.fc1(x)))


class Layer(nn.Module):
    """Its stream is a tensor, or under `attn_res` a list of sources."""

    def __init__(self, config: Config, reads_encoder: bool, index: int, layers: int) -> None:
        super().__init__()
        names = ("self_attn", *["encoder_attn"] * reads_encoder, "final")
        self.is_first = index == 0
        self.norm = config.norm
        self.dropout = nn.Dropout(config.dropout)
        self.self_attn = Attention(config)
        if reads_encoder:
            self.encoder_attn = Attention(config, reads_encoder=True)
        self.ffn = SwiGlu(config) if is_llama(config) else FeedForward(config)
        self.opens_block = dict.fromkeys(names, False)
        for number, name in enumerate(names, index * len(names)):
            if self.norm == "rezero":
                self.register_parameter(f"{name}_gate", nn.Parameter(torch.zeros(1)))
            else:
                self.add_module(f"{name}_layer_norm", make_norm(config, config.hidden))
            if self.norm == "sandwich" or (self.norm == "keel" and number > 0):
                self.add_module(f"{name}_post_layer_norm", make_norm(config, config.hidden))
            if self.norm in GATE_PARTS:
                sizes = config.streams, config.hidden, GATE_PARTS[self.norm]
                self.add_module(f"{name}_streams", StreamGates(*sizes, config.norm_eps))
            if self.norm == "attn_res":
                self.add_module(f"{name}_sources", SourceMix(config.hidden, config.norm_eps))
                sublayers = layers * len(names)
                blocks = min(config.residual_blocks, sublayers)
                self.opens_block[name] = number * blocks % sublayers < blocks

    def join(self, name: str, x: Any, alpha: Any, branch: nn.Module, *inputs: Any) -> Any:
        """One sublayer."""
        if self.norm == "rezero":
            return x + getattr(self, f"{name}_gate") * self.dropout(branch(x, *inputs))
        norm = getattr(self, f"{name}_layer_norm")
        second = getattr(self, f"{name}_post_layer_norm", None)

        def normed(x: Tensor) -> Any:
            return self.dropout(branch(norm(x), *inputs)).to(x.dtype)

        if self.norm == "pre_ln" or (self.norm == "keel" and second is None):
            return x + normed(x)
        if self.norm == "sandwich" and second:
            return x + second(normed(x))
        if self.norm == "keel" and second:
            return second((1 if self.is_first else alpha) * x + normed(x))
        if self.norm in GATE_PARTS:
            read, arguments = getattr(self, f"{name}_streams")(x)
            return StreamGates.write(x, arguments, normed(read))
        if self.norm == "attn_res":
            added = normed(getattr(self, f"{name}_sources")(x))
            return [*x, added] if self.opens_block[name] else [*x[:-1], x[-1] + added]
        if self.norm in ("deepnorm", "post_ln", "post_ln_init"):
            return norm(alpha * x + self.dropout(branch(x, *inputs)))
        raise ValueError(f"this code lacks the norm {self.norm}")

    def forward(
        self, x: Any, alpha: Any, own: Attend, across: Attend | None, memory: Tensor | None
    ) -> Any:
        x = self.join("self_attn", x, alpha, self.self_attn, own)
        if memory is not None:
            x = self.join("encoder_attn", x, alpha, self.encoder_attn, across, memory)
        return self.join("final", x, alpha, self.ffn)


class Stack(nn.Module):
    """The encoder or the decoder, from tokens to their last vectors."""

    def __init__(self, config: Config, decodes: bool, alpha: float | Tensor) -> None:
        super().__init__()
        self.alpha = alpha
        self.rotary = is_llama(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden)
        self.dropout = nn.Dropout(config.dropout)
        count = config.decoder_layers if decodes else config.encoder_layers
        reads_encoder = decodes and config.encoder_layers > 0
        self.layers = nn.ModuleList(Layer(config, reads_encoder, i, count) for i in range(count))
        self.norm = config.norm
        if self.norm in GATE_PARTS:
            self.streams = StreamGates(config.streams, config.hidden, 1, config.norm_eps)
        if self.norm == "attn_res":
            self.sources = SourceMix(config.hidden, config.norm_eps)
        ends_with_norm = self.norm in ("pre_ln", "sandwich", "attn_res", *GATE_PARTS)
        self.layer_norm = make_norm(config, config.hidden) if ends_with_norm else nn.Identity()

    def run(
        self,
        ids: Tensor,
        positions: Tensor,
        own: Attend,
        across: Attend | None = None,
        memory: Tensor | None = None,
    ) -> Any:
        """`positions` are from position_vectors."""
        x = self.embed_tokens(ids)
        if self.rotary:
            own = rotating(own, positions)
        else:
            x = x * self.embed_tokens.embedding_dim**0.5 + positions.to(x.dtype)
        x = self.dropout(x)
        if self.norm in GATE_PARTS:
            x = torch.stack([x] * self.streams.sizes[0], -2)
        if self.norm == "attn_res":
            x = [x]
        for layer in self.layers:
            x = layer(x, self.alpha, own, across, memory)
        if self.norm in GATE_PARTS:
            x, _ = self.streams(x)
        if self.norm == "attn_res":
            x = self.sources(x)
        return self.layer_norm(x)
