"""The plain peer's micro-batches, for each of PyTorch's three ways to attend within sentences."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import peer
import torch
from deepnet.deepnet_layers import Attend, sinusoids
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import flex_attention

FILLER_TOKENS = 32
SHORT_TOKENS = 128


class Tokens(NamedTuple):
    """One stack's input."""

    ids: Tensor  # [batch, length]
    positions: Tensor  # Their vectors.
    attend: Attend


class Batch(NamedTuple):
    source: Tokens
    decoder_input: Tokens
    across: Attend
    target: Tensor
    target_tokens: int


@dataclasses.dataclass(frozen=True)
class Padded:
    """Each sentence has a row of the batch."""

    seen_keys: Tensor | None  # Given unless it is causal.
    causal: bool = False
    by_hand: bool = False  # On a CPU, PyTorch's fused attention is the slower on short sentences.

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        if not self.by_hand:
            attend = functional.scaled_dot_product_attention
            return attend(q, k, v, self.seen_keys, is_causal=self.causal).transpose(1, 2)
        scores = q @ k.mT * q.size(-1) ** -0.5
        seen = self.seen_keys
        if seen is None:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        return (scores.where(seen, -math.inf).softmax(-1) @ v).transpose(1, 2)


@dataclasses.dataclass(frozen=True)
class Varlen:
    """FlashAttention over one packed row. It needs a GPU."""

    query_starts: Tensor
    key_starts: Tensor
    longest: int
    causal: bool

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        # Older versions of PyTorch lack it, and can still run the other two.
        from torch.nn.attention import varlen

        starts = self.query_starts, self.key_starts
        attend: Any = varlen.varlen_attn
        return attend(q[0], k[0], v[0], *starts, self.longest, self.longest, self.causal)[None]

    @staticmethod
    def of(queries: Sequence[int], keys: Sequence[int], causal: bool) -> "Varlen":
        starts = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
            for lengths in (queries, keys)
        )
        longest = 2 ** math.ceil(math.log2(max(*queries, *keys)))
        return Varlen(next(starts), next(starts), longest, causal)


@dataclasses.dataclass(frozen=True)
class Flex:
    """FlexAttention over one packed row. Its backward pass needs a GPU."""

    mask: flex_attention.BlockMask

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out: Any = flex_attention.flex_attention(q, k, v, block_mask=self.mask)
        return out.transpose(1, 2)

    @staticmethod
    def of(queries: Sequence[int], keys: Sequence[int], causal: bool) -> "Flex":
        of_query, of_key = (torch.repeat_interleave(torch.tensor(side)) for side in (queries, keys))

        def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            same = of_query[query] == of_key[key]
            return same & (key <= query) if causal else same

        sizes = sum(queries), sum(keys)
        return Flex(flex_attention.create_block_mask(sees, None, None, *sizes, of_key.device))


PACKED_ATTENTION: dict[str, Callable[[Sequence[int], Sequence[int], bool], Attend]] = {
    "varlen": Varlen.of,
    "flex": Flex.of,
}


def padded_batch(pairs: Sequence[peer.Pair], shape: peer.Shape) -> Batch:
    """It wastes little if the pairs are of like length."""
    batch = peer.make_batch(pairs, shape.eos_id)

    def positions(ids: Tensor) -> Tensor:
        return sinusoids(torch.arange(ids.size(1)), shape.hidden)

    by_hand = batch.source.is_cpu and batch.source.size(1) <= SHORT_TOKENS
    source = Padded(~batch.source_padding[:, None, None], by_hand=by_hand)
    return Batch(
        Tokens(batch.source, positions(batch.source), source),
        Tokens(batch.decoder_input, positions(batch.decoder_input), Padded(None, True, by_hand)),
        source,
        batch.target,
        batch.target_tokens,
    )


def _filled(pairs: Sequence[peer.Pair], rows: int) -> list[peer.Pair]:
    """Adds short pairs that predict nothing, until each side has `rows` tokens."""
    room = [rows - sum(len(pair[side]) for pair in pairs) for side in (0, 1)]
    count = math.ceil(max(room) / FILLER_TOKENS)
    fillers = [[(left + i) // count for left in room] for i in range(count)]
    return [*pairs, *(([0] * source, [peer.IGNORED] * target) for source, target in fillers)]


def _packed_batch(pairs: Sequence[peer.Pair], shape: peer.Shape, attention: str) -> Batch:
    attend = PACKED_ATTENTION[attention]
    sources = [source for source, _ in pairs]
    inputs = [[shape.eos_id, *target][:-1] for _, target in pairs]
    target = torch.tensor([[token for _, target in pairs for token in target]])

    def tokens(sentences: Sequence[Sequence[int]], causal: bool) -> Tokens:
        lengths = list(map(len, sentences))
        ids = torch.tensor([list(itertools.chain(*sentences))]).clamp(min=0)
        places = torch.tensor([place for length in lengths for place in range(length)])
        positions = sinusoids(places, shape.hidden)
        return Tokens(ids, positions, attend(lengths, lengths, causal))

    return Batch(
        tokens(sources, causal=False),
        tokens(inputs, causal=True),
        attend(list(map(len, inputs)), list(map(len, sources)), False),
        target,
        int((target != peer.IGNORED).sum()),
    )


def packed_batches(
    groups: Sequence[Sequence[peer.Pair]], rows: int, shape: peer.Shape, attention: str
) -> list[Batch]:
    """A batch of each group. They all have one shape, so that a layer is compiled only once."""
    filled = [_filled(pairs, rows) for pairs in groups]
    most = max(map(len, filled))
    empty: peer.Pair = ([], [])
    return [
        _packed_batch([*pairs, *[empty] * (most - len(pairs))], shape, attention)
        for pairs in filled
    ]
