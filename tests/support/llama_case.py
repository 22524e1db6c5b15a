"""Runs small Llama models both in deeppipe and in transformers."""

import os
import subprocess
import sys

import torch
import transformers
from documents import DocumentCase
from torch.nn import functional

VOCABULARY = 211
RENAMINGS = [
    ("model.norm", "decoder.layer_norm"),
    ("model.", "decoder."),
    ("lm_head", "decoder.output_projection"),
    ("input_layernorm", "self_attn_layer_norm"),
    ("post_attention_layernorm", "final_layer_norm"),
    ("o_proj", "out_proj"),
    ("mlp", "ffn"),
]


def our_name(name):
    for theirs, ours in RENAMINGS:
        name = name.replace(theirs, ours)
    return name


def log_probability(model, ids):
    ids = torch.tensor(ids)
    logits = model(input_ids=ids[None, :-1]).logits[0]
    return -functional.cross_entropy(logits.double(), ids[1:], reduction="sum")


def tokenize(folder, tokenizer, files, out):
    script = os.path.abspath("tools/tokenize_text.py")
    command = [
        sys.executable,
        script,
        f"--tokenizer={tokenizer}",
        f"--input={files}",
        f"--out={out}",
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


class PeerCase(DocumentCase):
    def open(self, run, *flags, stock=True):
        os.environ["HF_MODULES_CACHE"] = str(self.folder / "modules")
        folder = self.export(run, "--format=transformers", *flags).parent
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True, trust_remote_code=not stock
        )
        self.assertFalse(any(report.values()), report)
        return model

    @torch.no_grad()
    def assert_scores_agree(self, run, model, lines, **options):
        ours = self.scores(run, self.write_ids("ids", lines), **options)
        for ids, (score, count) in zip(lines, ours, strict=True):
            self.assertEqual(count, len(ids) - 1)
            self.assertAlmostEqual(
                score / count, log_probability(model, ids).item() / count, delta=1e-5
            )

    def assert_greedy_agrees(self, run, model, prompts, tokens, **options):
        generate = [
            "generate",
            f"--model={run}",
            self.write_ids("ids", prompts),
            f"--max_tokens={tokens}",
        ]
        lines = self.deeppipe(*generate, **options).stdout.splitlines()
        for ids, line in zip(prompts, lines, strict=True):
            start = torch.tensor([ids])
            theirs = model.generate(
                start, attention_mask=torch.ones_like(start), max_new_tokens=tokens, do_sample=False
            )
            self.assertEqual(list(map(int, line.split())), theirs[0].tolist())

    def save_llama(self, name, family="Llama", **settings):
        torch.manual_seed(1)
        sizes = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 6}
        config = getattr(transformers, f"{family}Config")(
            vocab_size=VOCABULARY, num_hidden_layers=6, initializer_range=0.1, **sizes, **settings
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():
            if weight.dim() == 1:
                torch.nn.init.uniform_(weight, 0.5, 1.5)
        model.save_pretrained(self.folder / name, max_shard_size="200KB")
        return model
