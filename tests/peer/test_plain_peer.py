"""The plain PyTorch peer is torchscale's model, in each of its forms."""

import random
import subprocess
import sys
import unittest
from unittest import mock

import peer
import peer_training
import plain_batches
import plain_peer
import torch
from torch.nn.attention import varlen

SHAPE = peer.Shape(3, 2, 32, 48, 2, vocab_size=50)


def random_pairs(count, seed):
    draw = random.Random(seed)
    return [
        tuple([draw.randrange(3, 50) for _ in range(draw.randint(2, 12))] for _ in range(2))
        for _ in range(count)
    ]


def sentence_by_sentence(q, k, v, query_starts, key_starts, most_queries, most_keys, causal):
    """What varlen_attn, which needs a GPU, is documented to do."""
    parts = []
    for i in range(len(query_starts) - 1):
        queries, keys = (slice(*starts[i : i + 2]) for starts in (query_starts, key_starts))
        assert len(q[queries]) <= most_queries and len(k[keys]) <= most_keys
        attend = plain_batches.Padded(None, causal)
        parts.append(attend(q[None, queries], k[None, keys], v[None, keys])[0])
    return torch.cat(parts)


class PlainPeerTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(1)
        self.theirs = peer.Peer(SHAPE)
        with torch.no_grad():
            for parameter in self.theirs.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
        weights = self.theirs.state_dict()
        weights["table.weight"] = weights.pop("decoder.output_projection.weight")
        self.ours = plain_peer.PlainPeer(SHAPE)
        self.ours.load_state_dict(weights)

    def assert_follows(self, batch, pairs):
        self.ours.zero_grad()
        self.theirs.zero_grad()
        loss, expected = self.ours.loss(batch, 0.1), self.theirs.loss(peer.make_batch(pairs), 0.1)
        torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
        self.assertEqual(batch.target_tokens, sum(len(target) for _, target in pairs))
        if loss.requires_grad:
            (loss + expected).backward()
            for name, parameter in self.theirs.named_parameters():
                own = self.ours.get_parameter(name).grad
                torch.testing.assert_close(own, parameter.grad, rtol=1e-3, atol=1e-6, msg=name)

    def test_compiled_for_padded_batches_of_any_size(self):
        self.ours.compile_layers(dynamic=True)
        for count in (5, 9):
            pairs = random_pairs(count, seed=count)
            self.assert_follows(plain_batches.padded_batch(pairs, SHAPE), pairs)

    def assert_packed_batches_follow(self, attention):
        groups = [random_pairs(4, seed=1), random_pairs(11, seed=2)]
        batches = plain_batches.packed_batches(groups, 128, SHAPE, attention)
        for batch, pairs in zip(batches, groups, strict=True):
            self.assertEqual((batch.source.ids.shape, batch.target.shape), ((1, 128), (1, 128)))
            self.assert_follows(batch, pairs)

    def test_packed_for_varlen_attention(self):
        with mock.patch.object(varlen, "varlen_attn", sentence_by_sentence):
            self.assert_packed_batches_follow("varlen")

    def test_packed_for_flex_attention(self):
        with torch.no_grad():
            self.assert_packed_batches_follow("flex")

    def test_the_verdicts_script_times_a_peer(self):
        script = peer_training.__file__.replace("peer_training", "gpu_peer")
        for name in ("torchscale", "eager"):
            flags = ["--device=cpu", "--step_tokens=128", "--batch_tokens", "64"]
            printed = subprocess.check_output([sys.executable, script, name, *"1882", *flags])
            self.assertGreater(float(printed.split(b"best target tokens/s: ")[-1]), 0)
