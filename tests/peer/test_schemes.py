"""The schemes for depth follow our PyTorch version, and that follows their authors' code."""

import importlib.util
import random
import types
from pathlib import Path

import torch
import transformers
from deepnet.deepnet_layers import Layer, position_vectors, rotating
from deepnet.deepnet_streams import SourceMix, StreamGates
from documents import random_documents
from harness import read_tensors, write_tensors
from llama_case import VOCABULARY, PeerCase, log_probability, our_name
from safetensors.torch import load_file
from torch.nn import functional
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection
from transformers.models.hy_v4.modeling_hy_v4 import HYV4HyperConnection, HYV4HyperHead

DOCUMENTS = random_documents([70, 7, 40, 1], VOCABULARY)
FRAMED = [[2, *ids, 2] for ids in DOCUMENTS]
DEEPNET = ("model.block=deepnet", "model.kv_heads=4", "model.activation=gelu")
CASES = [
    *([f"model.norm={norm}"] for norm in ("sandwich", "keel", "ihc", "mhc", "attn_res")),
    ["model.norm=keel", *DEEPNET],
    ["model.norm=mhc", "model.streams=7", *DEEPNET],
    ["model.norm=attn_res", "model.residual_blocks=3", *DEEPNET],
]


def shaken(module):
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module


class SchemeTest(PeerCase):
    def shaken_run(self, name, keys):
        """No query is 0 in it, and no gate is near its start."""
        self.train(name, "--data=tokens", *keys, "train.steps=0")
        tensors, draw = read_tensors(weights := self.export(name)), random.Random(1)
        for key, (shape, values) in tensors.items():
            if len(shape) == 1 or "streams" in key:
                for i in range(len(values)):
                    values[i] += draw.gauss(0, 0.2)
        write_tensors(weights, tensors)
        self.deeppipe("import", f"--from={weights.parent}", f"--out={name}.in")
        return f"{name}.in"

    def test_loss_and_raw_gradients_through_three_ranks_and_scores_and_cached_generation(self):
        self.prepare_tokens("tokens", DOCUMENTS, VOCABULARY)
        for number, keys in enumerate(CASES):
            with self.subTest(keys):
                model = self.open(run := self.shaken_run(f"case{number}", keys), stock=False)
                self.assert_scores_agree(run, model, FRAMED[:2])
                self.assert_greedy_agrees(run, model, FRAMED[1:2], 8, ranks=2)
                step = [f"train.init_from={run}", "train.steps=1", f"--gradients={run}.st"]
                self.train(f"{run}.run", "--data=tokens", *keys, *step, ranks=3)
                line = self.lines(f"{run}.run")[0]
                loss = -sum(log_probability(model, ids) for ids in FRAMED) / line["target_tokens"]
                loss.backward()
                self.assertAlmostEqual(line["loss"], loss.item(), delta=1e-4)
                gradients = load_file(self.folder / f"{run}.st")
                for key, weight in model.named_parameters():
                    # Some have no gradient but rounding errors, as has the query of a lone source.
                    limit = 1e-4 * weight.grad.norm() + 1e-7 * line["grad_norm"]
                    self.assertLess((gradients[key] - weight.grad).norm(), limit, key)


class AuthorsTest(PeerCase):
    @classmethod
    def fill_folder(cls):
        torch.manual_seed(1)

    def test_hyper_connections_are_those_of_hy_v4_and_deepseek_v4(self):
        sizes = {"hc_mult": 4, "hidden_size": 12, "hc_sinkhorn_iters": 20, "hc_magnitude": 2}
        config = types.SimpleNamespace(hc_eps=1e-6, rms_norm_eps=1e-5, **sizes)
        streams, branch = torch.randn(2, 5, 4, 12), torch.randn(2, 5, 12)
        for parts, kind in enumerate(
            (HYV4HyperHead, HYV4HyperConnection, DeepseekV4HyperConnection), 1
        ):
            theirs, ours = shaken(kind(config)), StreamGates(4, 12, parts, 1e-5)
            ours.load_state_dict(
                dict(zip(("weight", "bias", "scale"), theirs.parameters(), strict=True))
            )
            read, arguments = ours(streams)
            *gates, expected = [theirs(streams)] if parts == 1 else theirs(streams)
            torch.testing.assert_close(read, expected)
            if gates:
                mixed = gates[1].mT @ streams if parts == 3 else streams
                expected = mixed + gates[0][..., None] * branch[..., None, :]
                torch.testing.assert_close(
                    ours.write(streams, arguments, branch), expected, rtol=0, atol=2e-5
                )

    def test_attention_residuals_are_those_of_fla(self):
        # The package itself would import Triton's kernels.
        package = Path(importlib.util.find_spec("fla").submodule_search_locations[0])
        spec = importlib.util.spec_from_file_location("naive", package / "ops/attnres/naive.py")
        spec.loader.exec_module(naive := importlib.util.module_from_spec(spec))
        ours, sources = shaken(SourceMix(12, 1e-5)), list(torch.randn(5, 7, 12))
        expected = naive.naive_attnres(ours.query, sources, ours.gain, rms_eps=1e-5)
        torch.testing.assert_close(ours(sources), expected)

    def test_a_sandwich_is_a_layer_of_gemma_2(self):
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_attention_heads": 2,
            "head_dim": 8,
        }
        sizes |= {"num_key_value_heads": 2, "query_pre_attn_scalar": 8, "num_hidden_layers": 1}
        config = transformers.Gemma2Config(
            vocab_size=9, hidden_activation="silu", attn_logit_softcapping=None, **sizes
        )
        gemma = shaken(transformers.Gemma2Model(config))
        keys = {
            "block": "llama",
            "norm": "sandwich",
            "hidden": 16,
            "ffn": 24,
            "heads": 2,
            "kv_heads": 2,
        }
        own = types.SimpleNamespace(
            dropout=0, norm_eps=1e-6, qk_norm=False, rotary_base=1e4, **keys
        )
        names = {"post_attention_layernorm": "self_attn_post_layer_norm"}
        names |= {"pre_feedforward_layernorm": "final_layer_norm"}
        names |= {"post_feedforward_layernorm": "final_post_layer_norm"}
        weights = {}
        for key, weight in gemma.layers[0].state_dict().items():
            first, _, rest = key.partition(".")
            weights[our_name(f"{names.get(first, first)}.{rest}")] = weight + ("norm" in key)
        (layer := Layer(own, False, 0, 1)).load_state_dict(weights)

        def attend(*heads):
            heads = (tensor.transpose(1, 2) for tensor in heads)
            return functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)

        x = torch.randn(1, 6, 16)
        ours = layer(x, 1, rotating(attend, position_vectors(torch.arange(6), own)), None, None)
        torch.testing.assert_close(gemma.norm(ours), gemma(inputs_embeds=x).last_hidden_state)
