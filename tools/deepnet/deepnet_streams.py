"""The parts of the residual schemes that have several streams, or several sources."""

import torch
from torch import Tensor, nn
from torch.nn import functional

FLOOR = 1e-6
SINKHORN_ROUNDS = 20


class StreamGates(nn.Module):
    """Hyper-connections' gates. Their first part reads, a second writes, and a third mixes."""

    def __init__(self, streams: int, hidden: int, parts: int, eps: float) -> None:
        super().__init__()
        self.sizes = [streams, streams, streams * streams][:parts]
        self.eps = eps
        self.weight = nn.Parameter(torch.zeros(sum(self.sizes), streams * hidden))
        self.bias = nn.Parameter(torch.zeros(sum(self.sizes)))
        self.scale = nn.Parameter(torch.zeros(parts))

    def forward(self, streams: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Reads [..., streams, hidden]. Also gives the other gates' arguments, for `write`."""
        joined = streams.flatten(-2)
        inverse = torch.rsqrt(joined.square().mean(-1, keepdim=True) + self.eps)
        logits = torch.split(functional.linear(joined, self.weight) * inverse, self.sizes, -1)
        parts = zip(logits, self.scale, torch.split(self.bias, self.sizes), strict=True)
        read, *others = (own * scale + bias for own, scale, bias in parts)
        return ((read.sigmoid() + FLOOR)[..., None] * streams).sum(-2), others

    @staticmethod
    def write(streams: Tensor, arguments: list[Tensor], branch: Tensor) -> Tensor:
        if len(arguments) > 1:
            mix = torch.unflatten(arguments[1], -1, (streams.size(-2), -1)).softmax(-1) + FLOOR
            for step in range(2 * SINKHORN_ROUNDS - 1):
                mix = mix / mix.sum(-1 if step % 2 else -2, keepdim=True)
            # A matrix product would round the streams under autocast.
            streams = (mix[..., None] * streams[..., None, :]).sum(-3)
        return streams + 2 * arguments[0].sigmoid()[..., None] * branch[..., None, :]


class SourceMix(nn.Module):
    """Attention residuals' softmax over a token's sources."""

    def __init__(self, hidden: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.query = nn.Parameter(torch.zeros(hidden))
        self.gain = nn.Parameter(torch.ones(hidden))

    def forward(self, sources: list[Tensor]) -> Tensor:
        values = torch.stack(sources)
        inverse = torch.rsqrt(values.square().mean(-1, keepdim=True) + self.eps)
        scores = (values * (self.query * self.gain)).sum(-1, keepdim=True) * inverse
        return (scores.softmax(0) * values).sum(0)
