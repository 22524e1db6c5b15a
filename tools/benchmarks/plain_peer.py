"""Our DeepNorm translator as a careful user would train it in plain PyTorch, with torch.compile."""

from typing import Any, cast

import peer
import torch
from deepnet.deepnet_layers import Stack
from plain_batches import Batch
from torch import Tensor, nn
from torch.nn import functional


def initial_stack(shape: peer.Shape, decodes: bool) -> Stack:
    n, m = shape.encoder_layers, shape.decoder_layers
    k = (n**4 * m) ** (1 / 16)
    alpha, beta = ((3 * m) ** 0.25, (12 * m) ** -0.25) if decodes else (0.81 * k, 0.87 / k)
    # A tensor and not a constant, so that one compiled layer serves every depth.
    stack = Stack(shape, decodes, torch.tensor(alpha))
    nn.init.normal_(stack.embed_tokens.weight, std=shape.hidden**-0.5)
    for name, module in stack.layers.named_modules():
        if isinstance(module, nn.Linear):
            chooses = name.endswith(("q_proj", "k_proj"))
            nn.init.xavier_normal_(module.weight, gain=1 if chooses else beta)
            nn.init.zeros_(module.bias)
    return stack


class Head(nn.Module):
    def forward(self, x: Tensor, table: Tensor, target: Tensor, label_smoothing: float) -> Tensor:
        return functional.cross_entropy(
            functional.linear(x, table).flatten(0, 1).float(),
            target.flatten(),
            ignore_index=peer.IGNORED,
            label_smoothing=label_smoothing,
        )


class PlainPeer(nn.Module):
    """An encoder and a decoder with one table."""

    def __init__(self, shape: peer.Shape) -> None:
        super().__init__()
        self.encoder = initial_stack(shape, decodes=False)
        self.decoder = initial_stack(shape, decodes=True)
        self.table = self.encoder.embed_tokens = self.decoder.embed_tokens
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
        memory = self.encoder.run(*batch.source)
        x = self.decoder.run(*batch.decoder_input, batch.across, memory)
        return self.head(x, self.table.weight, batch.target, label_smoothing)
