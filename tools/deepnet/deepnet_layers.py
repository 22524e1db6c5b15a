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

# It takes queries, keys and values, each [batch, length, heads, width].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# Anything with deeppipe's `model` keys as attributes.
Config = Any


def sinusoids(places: Tensor, hidden: int) -> Tensor:
    """The vectors of places in a sentence, counted from 0: all sines, and then all cosines."""
    half = hidden // 2
    steps = torch.arange(half, dtype=torch.float64)
    every_place = torch.arange(int(places.max()) + 1, dtype=torch.float64) + 2
    angles = torch.outer(every_place, torch.exp(-steps * math.log(10000) / (half - 1)))
    table = functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, hidden % 2))
    return table.float().to(places.device)[places]


def project(x: Tensor, *projections: nn.Linear) -> tuple[Tensor, ...]:
    """Several projections of one input, in one product."""
    weight = torch.cat([projection.weight for projection in projections])
    bias = torch.cat([projection.bias for projection in projections])
    return functional.linear(x, weight, bias).chunk(len(projections), dim=-1)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(config.hidden, config.hidden) for _ in range(4)
        )

    def forward(self, x: Tensor, attend: Attend, memory: Tensor | None = None) -> Any:
        if memory is None:
            inputs = project(x, self.q_proj, self.k_proj, self.v_proj)
        else:
            inputs = (self.q_proj(x), *project(memory, self.k_proj, self.v_proj))
        q, k, v = (torch.unflatten(tensor, -1, (self.heads, -1)) for tensor in inputs)
        return self.out_proj(attend(q, k, v).flatten(-2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden, config.ffn)
        self.activation = nn.GELU() if config.activation == "gelu" else nn.ReLU()
        self.fc2 = nn.Linear(config.ffn, config.hidden)

    def forward(self, x: Tensor) -> Any:
        return self.fc2(self.activation(self.fc1(x)))


class Layer(nn.Module):
    def __init__(self, config: Config, reads_encoder: bool) -> None:
        super().__init__()
        self.norm = config.norm
        self.dropout = nn.Dropout(config.dropout)
        self.self_attn = Attention(config)
        if reads_encoder:
            self.encoder_attn = Attention(config)
        self.ffn = FeedForward(config)
        for name in ("self_attn", *["encoder_attn"] * reads_encoder, "final"):
            if self.norm == "rezero":
                self.register_parameter(f"{name}_gate", nn.Parameter(torch.zeros(1)))
            else:
                self.add_module(f"{name}_layer_norm", nn.LayerNorm(config.hidden))

    def join(self, name: str, x: Tensor, alpha: Any, branch: nn.Module, *inputs: Any) -> Any:
        """One sublayer."""
        if self.norm == "rezero":
            return x + getattr(self, f"{name}_gate") * self.dropout(branch(x, *inputs))
        norm = getattr(self, f"{name}_layer_norm")
        if self.norm == "pre_ln":
            return x + self.dropout(branch(norm(x), *inputs))
        return norm(alpha * x + self.dropout(branch(x, *inputs)))

    def forward(
        self, x: Tensor, alpha: Any, own: Attend, across: Attend | None, memory: Tensor | None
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
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden)
        self.dropout = nn.Dropout(config.dropout)
        count = config.decoder_layers if decodes else config.encoder_layers
        reads_encoder = decodes and config.encoder_layers > 0
        self.layers = nn.ModuleList(Layer(config, reads_encoder) for _ in range(count))
        self.layer_norm = nn.LayerNorm(config.hidden) if config.norm == "pre_ln" else nn.Identity()

    def run(
        self,
        ids: Tensor,
        positions: Tensor,
        own: Attend,
        across: Attend | None = None,
        memory: Tensor | None = None,
    ) -> Any:
        x = self.embed_tokens(ids) * self.embed_tokens.embedding_dim**0.5
        x = self.dropout(x + positions.to(x.dtype))
        for layer in self.layers:
            x = layer(x, self.alpha, own, across, memory)
        return self.layer_norm(x)
