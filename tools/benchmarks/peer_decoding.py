"""Greedy decoding by torchscale, with its own key-value cache."""

from collections.abc import Sequence
from typing import Any

import peer
import torch
from text_files import tidy_spaces
from torch import Tensor


def _keep(rows: Tensor, cache: dict[int, dict[str, Tensor]], memory: Any) -> None:
    for layer in cache.values():
        layer.update({key: value[rows] for key, value in layer.items()})
    if memory is not None:
        for key in ("encoder_out", "encoder_padding_mask"):
            memory[key] = memory[key][rows]


@torch.inference_mode()
def greedy(
    model: peer.Peer,
    sources: Sequence[Sequence[int]],
    limits: Sequence[int],
    prompt: Sequence[int] = (),
) -> list[list[int]]:
    """The tokens before each end of sentence, which comes within its limit.

    A language model's sources are empty. Finished sentences leave the batch.
    """
    eos = model.shape.eos_id
    memory = None
    if model.encoder is not None:
        batch = peer.make_batch([(source, [eos]) for source in sources])
        memory = model.encoder(batch.source, encoder_padding_mask=batch.source_padding)
    results: list[list[int]] = [[] for _ in sources]
    live = torch.arange(len(sources))
    room = torch.tensor(limits) + len(prompt)
    tokens = torch.full((len(sources), 1), eos)
    cache: dict[int, dict[str, Tensor]] = {}
    while len(live) > 0:
        logits = model.decoder(tokens, encoder_out=memory, incremental_state=cache)[0][:, -1]
        place = tokens.size(1)
        chosen = logits.argmax(dim=1)
        if place <= len(prompt):
            chosen.fill_(prompt[place - 1])
        going = (chosen != eos) & (place < room[live])
        if not going.all():
            for row in (~going).nonzero().flatten().tolist():
                results[int(live[row])] = tokens[row, 1:].tolist()
            _keep(going, cache, memory)
        live = live[going]
        tokens = torch.cat([tokens, chosen.unsqueeze(1)], dim=1)[going]
    return results


def translate(model: peer.Peer, vocabulary: Any, lines: list[str], batch: int) -> list[str]:
    """Translates in batches of similar lengths, under `deeppipe translate`'s limit on length."""
    sources = [[*pieces, model.shape.eos_id] for pieces in vocabulary.encode(lines)]
    order = sorted(range(len(lines)), key=lambda i: len(sources[i]))
    output: dict[int, str] = {}
    for first in range(0, len(order), batch):
        chosen = order[first : first + batch]
        limits = [max(2 * len(sources[i]) + 10, 2 * model.shape.longest_side) for i in chosen]
        results = greedy(model, [sources[i] for i in chosen], limits)
        output.update(zip(chosen, vocabulary.decode(results), strict=True))
    return [tidy_spaces(output[i]) for i in range(len(lines))]
