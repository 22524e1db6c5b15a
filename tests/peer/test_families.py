"""Qwen, Mistral and Llama 3 go in and out, and Muon follows PyTorch's."""

import copy
import json
from unittest import mock

import torch
import transformers
from documents import random_documents
from llama_case import VOCABULARY, PeerCase, log_probability, our_name
from safetensors.torch import load_file

DOCUMENTS = random_documents([150, 7, 40, 1, 99], VOCABULARY)
FRAMED = [[2, *ids, 2] for ids in DOCUMENTS]
STRETCH = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
STRETCH |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "Llama": {"rope_parameters": STRETCH, "head_dim": 16, "eos_token_id": [2, 9]},
    "Mistral": {"sliding_window": 160, "head_dim": 12},
    "Qwen2": {"tie_word_embeddings": True},
    "Qwen3": {"head_dim": 64},
}
KEYS = ("train.microbatches=3", "train.sequence_tokens=160", "train.precision=fp32")


class FamilyTest(PeerCase):
    @classmethod
    def fill_folder(cls):
        cls.prepare_tokens("tokens", DOCUMENTS, VOCABULARY)

    def bring_in(self, name, family):
        model = self.save_llama(name, family, num_key_value_heads=2, **FAMILIES[family])
        self.deeppipe("import", f"--from={name}", f"--out={name}.in")
        return model

    def tune(self, name, *keys, **options):
        flags = ("--data=tokens", f"--out={name}.run", f"train.init_from={name}.in")
        self.deeppipe("train", *flags, *KEYS, *keys, **options)

    @staticmethod
    def go_back(model):
        model.zero_grad()
        tokens = sum(len(ids) - 1 for ids in FRAMED)
        (-sum(log_probability(model, ids) for ids in FRAMED) / tokens).backward()

    def test_each_scores_learns_and_writes_as_in_transformers_and_comes_back_unchanged(self):
        for family in FAMILIES:
            with self.subTest(family):
                model = self.bring_in(family, family)
                self.assert_scores_agree(f"{family}.in", model, FRAMED, ranks=3)
                self.assert_greedy_agrees(f"{family}.in", model, [[5], DOCUMENTS[2]], 20, ranks=3)
                self.tune(family, "train.steps=1", f"--gradients={family}.st", ranks=3)
                self.go_back(model)
                gradients = load_file(self.folder / f"{family}.st")
                for key, weight in model.named_parameters():
                    error = (gradients[our_name(key)] - weight.grad).norm()
                    self.assertLess(error, 1e-4 * weight.grad.norm(), key)
                exported = self.open(f"{family}.in")
                self.assertIs(type(exported), type(model))
                torch.testing.assert_close(
                    exported.state_dict(), model.state_dict(), rtol=0, atol=0
                )
                ours = exported.config.to_dict()
                for key, value in model.config.to_dict().items():
                    if key not in ("_name_or_path", "initializer_range"):
                        self.assertEqual(ours[key], value, key)
                own = self.open(f"{family}.in", "--own_class", stock=False)
                self.assertEqual(type(own).__name__, "DeepNetForCausalLM")
                self.assert_scores_agree(f"{family}.in", own, FRAMED[:1])

    def test_a_window_longer_than_the_sliding_one_is_refused_by_name(self):
        self.bring_in("slides", "Mistral")
        longer = "train.sequence_tokens=161"
        train = [
            "train",
            "--data=tokens",
            "--out=slid",
            "train.init_from=slides.in",
            "train.steps=1",
        ]
        self.assert_refused([*train, longer], "sliding_window")
        score = ["score", "--model=slides.in", self.write_ids("ids", FRAMED)]
        self.assert_refused([*score, longer], "sliding_window")
        self.deeppipe(*train, "model.decoder_layers=7")
        self.assertEqual(self.open("slid").config.sliding_window, 160)

    def test_our_own_class_generates_with_a_cache_and_trains_on(self):
        keys = ["model.block=llama", "model.encoder_layers=0", "model.kv_heads=1", "train.steps=3"]
        self.deeppipe("train", "--data=tokens", "--out=deep", *keys, *KEYS)
        model, lengths = self.open("deep", stock=False), []
        model.decoder.layers[0].register_forward_pre_hook(lambda _, x: lengths.append(x[0].size(1)))
        ids = torch.tensor([[2, 2, 5, 6], [7, 8, 9, 10]])
        options = {"attention_mask": (ids > 2).long(), "max_new_tokens": 5, "min_new_tokens": 5}
        cached = model.generate(ids, num_beams=2, **options)
        self.assertEqual(lengths, [4, 1, 1, 1, 1])
        uncached = model.generate(ids, num_beams=2, use_cache=False, **options)
        self.assertEqual(cached.tolist(), uncached.tolist())
        loss = model(ids, labels=ids).loss
        self.assertAlmostEqual(
            model(ids, labels=ids, num_items_in_batch=12).loss.item(), loss.item() / 2
        )
        loss.backward()
        self.assertTrue(all(weight.grad is not None for weight in model.parameters()))

    def with_pytorchs_muon(self, model):
        matrices = [w for key, w in model.named_parameters() if key.endswith("proj.weight")]
        vectors = [weight for weight in model.parameters() if weight.dim() == 1]
        groups = [{"params": vectors, "weight_decay": 0}, {"params": [model.lm_head.weight]}]
        optimizers = [
            torch.optim.Muon(matrices, 0.002, weight_decay=2, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(groups, 0.002, (0.9, 0.98), weight_decay=2),
        ]
        for _ in range(3):
            self.go_back(model)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            for optimizer in optimizers:
                optimizer.step()
        return {our_name(key): w for key, w in model.named_parameters() if w.dim() == 2}

    def test_muon_is_as_near_to_pytorchs_as_that_is_to_itself_without_bf16(self):
        model = self.bring_in("muon", "Qwen2")
        keys = ["optimizer.kind=muon", "optimizer.lr=0.002", "optimizer.warmup_steps=0"]
        self.tune("muon", *keys, "optimizer.weight_decay=2", "train.steps=3", ranks=3)
        start, ours = (load_file(self.export(run)) for run in ("muon.in", "muon.run"))
        theirs = self.with_pytorchs_muon(copy.deepcopy(model))
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            exact = self.with_pytorchs_muon(model)

        def errors(a, b):
            shares = [(a[k] - b[k]).norm() / (exact[k] - start[k]).norm() for k in exact]
            return torch.stack(shares).detach()

        rounding, apart, own = errors(theirs, exact), errors(ours, theirs), errors(ours, exact)
        print(f"of a matrix's change: bf16 {rounding.mean():.3f}, ours {own.mean():.3f}")
        self.assertLess(own.mean(), 1.25 * rounding.mean())
        # Two independent errors of one size are sqrt(2) times that apart.
        self.assertLess(apart.max(), 2 * rounding.max())

    def test_a_model_of_token_files_leaves_with_the_tokeniser_that_it_is_given(self):
        from tokenizers import Tokenizer, models, pre_tokenizers

        keys = ["model.block=llama", "model.norm=pre_ln", "model.encoder_layers=0", "train.steps=0"]
        self.deeppipe("train", "--data=tokens", "--out=bare", *keys)
        export = ["export", "--model=bare", "--out=given", "--format=transformers"]
        for size in (VOCABULARY + 1, VOCABULARY):
            words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(size)}, "w0"))
            words.pre_tokenizer = pre_tokenizers.Whitespace()
            (folder := self.folder / f"words{size}").mkdir()
            words.save(str(folder / "tokenizer.json"))
        self.assert_refused([*export, f"--tokenizer=words{VOCABULARY + 1}"], "212 tokens")
        self.assert_refused([*export, "--tokenizer=tokens"], "tokenizer.json")
        self.deeppipe(*export, f"--tokenizer={folder}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder / "given")
        self.assertEqual((tokenizer("w7 w99").input_ids, tokenizer.eos_token_id), ([7, 99], 2))
        self.assertEqual(
            json.loads((self.folder / "given/config.json").read_text())["vocab_size"], 211
        )
