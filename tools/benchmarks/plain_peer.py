"""Our DeepNorm translator as a careful user would write it in plain PyTorch, for torch.compile.

Its parameters have our exported names. Under autocast its stream stays in fp32, as ours does.
"""

from typing import Any, cast

import peer
import torch
from plain_batches import Attend, Batch, Tokens
from torch import Tensor, nn
from torch.nn import functional


def project(x: Tensor, *projections: nn.Linear) -> tuple[Tensor, ...]:
    """Several projections of one input, in one product."""
    weight = torch.cat([projection.weight for projection in projections])
    bias = torch.cat([projection.bias for projection in projections])
    return functional.linear(x, weight, bias).chunk(len(projections), dim=-1)


class Attention(nn.Module):
    def __init__(self, shape: peer.Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(shape.hidden, shape.hidden) for _ in range(4)
        )

    def forward(self, x: Tensor, attend: Attend, memory: Tensor | None = None) -> Any:
        if memory is None:
            inputs = project(x, self.q_proj, self.k_proj, self.v_proj)
        else:
            inputs = (self.q_proj(x), *project(memory, self.k_proj, self.v_proj))
        q, k, v = (torch.unflatten(tensor, -1, (self.heads, -1)) for tensor in inputs)
        return self.out_proj(attend(q, k, v).flatten(-2))


class FeedForward(nn.Module):
    def __init__(self, shape: peer.Shape) -> None:
        super().__init__()
        self.fc1 = nn.Linear(shape.hidden, shape.ffn)
        self.fc2 = nn.Linear(shape.ffn, shape.hidden)

    def forward(self, x: Tensor) -> Any:
        return self.fc2(self.fc1(x).relu())


class Layer(nn.Module):
    def __init__(self, shape: peer.Shape, decodes: bool) -> None:
        super().__init__()
        self.dropout = nn.Dropout(shape.dropout)
        self.self_attn = Attention(shape)
        self.self_attn_layer_norm = nn.LayerNorm(shape.hidden)
        if decodes:
            self.encoder_attn = Attention(shape)
            self.encoder_attn_layer_norm = nn.LayerNorm(shape.hidden)
        self.ffn = FeedForward(shape)
        self.final_layer_norm = nn.LayerNorm(shape.hidden)

    def forward(
        self, x: Tensor, alpha: Tensor, own: Attend, across: Attend, memory: Tensor | None
    ) -> Any:
        x = self.self_attn_layer_norm(alpha * x + self.dropout(self.self_attn(x, own)))
        if memory is not None:
            branch = self.encoder_attn(x, across, memory)
            x = self.encoder_attn_layer_norm(alpha * x + self.dropout(branch))
        return self.final_layer_norm(alpha * x + self.dropout(self.ffn(x)))


class Stack(nn.Module):
    def __init__(self, shape: peer.Shape, table: nn.Embedding, decodes: bool) -> None:
        super().__init__()
        n, m = shape.encoder_layers, shape.decoder_layers
        k = (n**4 * m) ** (1 / 16)
        alpha, beta = ((3 * m) ** 0.25, (12 * m) ** -0.25) if decodes else (0.81 * k, 0.87 / k)
        # A tensor and not a constant, so that one compiled layer serves every depth.
        self.alpha = torch.tensor(alpha)
        self.embed_tokens = table
        self.dropout = nn.Dropout(shape.dropout)
        self.layers = nn.ModuleList(Layer(shape, decodes) for _ in range(m if decodes else n))
        for name, module in self.layers.named_modules():
            if isinstance(module, nn.Linear):
                chooses = name.endswith(("q_proj", "k_proj"))
                nn.init.xavier_normal_(module.weight, gain=1 if chooses else beta)
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Tokens, across: Attend, memory: Tensor | None = None) -> Any:
        scale = self.embed_tokens.embedding_dim**0.5
        x = self.dropout(scale * self.embed_tokens(tokens.ids) + tokens.positions)
        for layer in self.layers:
            x = layer(x, self.alpha, tokens.attend, across, memory)
        return x


class Head(nn.Module):
    def forward(self, x: Tensor, table: Tensor, target: Tensor, label_smoothing: float) -> Tensor:
        return functional.cross_entropy(
            functional.linear(x, table).flatten(0, 1).float(),
            target.flatten(),
            ignore_index=peer.IGNORED,
            label_smoothing=label_smoothing,
        )


class PlainPeer(nn.Module):
    """An encoder and a decoder with ReLU and one table."""

    def __init__(self, shape: peer.Shape) -> None:
        super().__init__()
        self.table = nn.Embedding(shape.vocab_size, shape.hidden)
        nn.init.normal_(self.table.weight, std=shape.hidden**-0.5)
        self.encoder = Stack(shape, self.table, decodes=False)
        self.decoder = Stack(shape, self.table, decodes=True)
        self.head = Head()

    def compile_layers(self, dynamic: bool) -> None:
        """Each kind of layer is compiled once, and all the layers of that kind share its code."""
        torch._dynamo.config.recompile_limit = 64
        options = {}
        if self.table.weight.is_cpu:
            # There, the compiler's own random numbers are slower than PyTorch's usual ones, and its
            # patterns would put the fused attention back.
            options = {"fallback_random": True, "pattern_matcher": False}
        for module in (*self.encoder.layers, *self.decoder.layers, self.head):
            cast(Any, module).compile(dynamic=dynamic, fullgraph=True, options=options)

    def loss(self, batch: Batch, label_smoothing: float = 0.0) -> Any:
        """Nats per target token."""
        memory = self.encoder(batch.source, batch.across)
        x = self.decoder(batch.decoder_input, batch.across, memory)
        return self.head(x, self.table.weight, batch.target, label_smoothing)
