"""Exported models compute in transformers and in CTranslate2 what they compute here."""

import json
import os
import random
import subprocess
import sys
import unicodedata

os.environ["HF_HUB_OFFLINE"] = "1"

import ctranslate2
import sentencepiece
import torch
import transformers
from harness import NORMS, STOCK_NORMS, Case, read_tensors, write_tensors
from safetensors.torch import load_file
from toy_corpus import toy_pairs

CONFIG = """
model { encoder_layers: 3 decoder_layers: 2 hidden: 24 ffn: 40 heads: 2 }
train { steps: 150 microbatches: 2 microbatch_tokens: 96 precision: "fp32" }
optimizer { lr: 0.01 warmup_steps: 50 }
runtime { device: "cpu" peak_tflops: 0.1 threads: 1 }
"""
PAIRS = toy_pairs(12, random.Random(2))
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
MOST_PIECES = 40
LANGUAGE_MODEL = ("--data=english", "model.encoder_layers=0")


class ExportCase(Case):
    config = CONFIG
    pairs = 500

    @classmethod
    def fill_folder(cls):
        super().fill_folder()
        cls.prepare("english", "--langs=en")

    def our_scores(self, run, translator=True):
        flags = ["--src=valid.de"] if translator else []
        lines = self.deeppipe("score", f"--model={run}", "--tgt=valid.en", *flags).stdout
        return torch.tensor([float(line.split()[0]) for line in lines.splitlines()]).double()

    def our_greedy(self, run, *flags):
        translate = ["translate", f"--model={run}", "--beam=1", "--input=valid.de", *flags]
        return self.deeppipe(*translate, f"--max_tokens={MOST_PIECES + 1}").stdout.splitlines()


class TransformersTest(ExportCase):
    def open(self, folder, task, stock):
        os.environ["HF_MODULES_CACHE"] = str(self.folder / "modules")
        trust = {"trust_remote_code": not stock}
        auto = getattr(transformers, f"AutoModelFor{task}")
        model, report = auto.from_pretrained(folder, output_loading_info=True, **trust)
        self.assertFalse(any(report.values()), report)
        return model, transformers.AutoTokenizer.from_pretrained(folder, **trust)

    def exported(self, run, task, stock=True, flags=()):
        """The model as it opens, once it is checked that saving and reopening changes nothing."""
        folder = self.export(run, "--format=transformers", *flags).parent
        self.assertEqual((folder / "modeling_deepnet.py").exists(), not stock)
        first = self.open(folder, task, stock)
        for part in first:
            part.save_pretrained(self.folder / f"{run}.again")
        model, tokenizer = self.open(self.folder / f"{run}.again", task, stock)
        torch.testing.assert_close(model.state_dict(), first[0].state_dict(), rtol=0, atol=0)
        self.assertEqual(tokenizer(SOURCES), first[1](SOURCES))
        return model, tokenizer

    @torch.no_grad()
    def scores(self, model, tokenizer):
        targets = tokenizer(TARGETS, padding=True, padding_side="right", return_tensors="pt")
        ids, real = targets.input_ids, targets.attention_mask
        if model.config.is_encoder_decoder:
            before = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=tokenizer.eos_token_id)
            sources = tokenizer(SOURCES, padding=True, return_tensors="pt")
            logits = model(**sources, decoder_input_ids=before).logits
        else:
            logits = model(**targets).logits
            ids = ids.roll(-1, 1).masked_fill(real.roll(-1, 1) == 0, tokenizer.eos_token_id)
        return (logits.double().log_softmax(-1).gather(2, ids[..., None])[..., 0] * real).sum(1)

    def greedy(self, model, tokenizer, texts):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        found = model.generate(**inputs, num_beams=1, max_new_tokens=MOST_PIECES)
        return tokenizer.batch_decode(found, skip_special_tokens=True)

    def test_translators_of_every_norm(self):
        unshared = (
            "model.share_embeddings=false",
            "model.activation=gelu",
            "model.hidden=25",
            "model.heads=5",
        )
        cases = [(norm, ()) for norm in NORMS] + [
            (norm, unshared) for norm in ("deepnorm", "pre_ln")
        ]
        for number, (norm, keys) in enumerate(cases):
            with self.subTest(norm=norm, keys=keys):
                self.train(run := f"both{number}", f"model.norm={norm}", *keys)
                stock = norm in STOCK_NORMS and not (norm == "pre_ln" and keys)
                opened = self.exported(run, "Seq2SeqLM", stock)
                torch.testing.assert_close(
                    self.scores(*opened), self.our_scores(run), rtol=0, atol=1e-4
                )
                self.assertEqual(self.greedy(*opened, SOURCES), self.our_greedy(run))

    def test_language_models_of_every_norm(self):
        for number, norm in enumerate((*NORMS, "deepnorm", "pre_ln")):
            with self.subTest(norm=norm, number=number):
                shared = f"model.share_embeddings={str(number < len(NORMS)).lower()}"
                self.train(run := f"decoder{number}", f"model.norm={norm}", *LANGUAGE_MODEL, shared)
                opened = self.exported(run, "CausalLM", norm in STOCK_NORMS)
                ours = self.our_scores(run, translator=False)
                torch.testing.assert_close(self.scores(*opened), ours, rtol=0, atol=1e-4)
                prompts = ["the dog", "an old woman hides the"]
                generate = ["generate", f"--model={run}", f"--max_tokens={MOST_PIECES + 1}"]
                ours = [
                    self.deeppipe(*generate, f"--prompt={one}").stdout.strip() for one in prompts
                ]
                self.assertEqual(self.greedy(*opened, prompts), ours)

    @torch.no_grad()
    def test_masked_models_are_torchscales(self):
        import peer

        for norm in peer.NORMS:
            self.train(
                run := f"masked-{norm}",
                f"model.norm={norm}",
                "--data=english",
                "model.decoder_layers=0",
            )
            theirs = peer.load(self.export(run).parent)
            model, tokenizer = self.exported(run, "MaskedLM", stock=False)
            inputs = tokenizer(TARGETS, padding=True, return_tensors="pt")
            expected = theirs(peer.make_batch([(ids, ids) for ids in tokenizer(TARGETS).input_ids]))
            real = inputs.attention_mask.bool()
            torch.testing.assert_close(
                model(**inputs).logits[real], expected[real], rtol=0, atol=1e-4
            )

    def test_a_thousand_layers_in_shards(self):
        self.train("deep", "model.encoder_layers=500", "model.decoder_layers=500", "train.steps=10")
        opened = self.exported("deep", "Seq2SeqLM", flags=["--shard_mib=8"])
        self.assertEqual(len(list((self.folder / "deep.export").glob("model-*-of-00003.*"))), 3)
        torch.testing.assert_close(self.scores(*opened), self.our_scores("deep"), rtol=1e-5, atol=0)

    def test_half_precision_rounds_as_pytorch_does(self):
        self.train("half", "train.steps=0")
        path = self.export("half")
        tensors = read_tensors(path)
        values = tensors["encoder.layers.0.self_attn.q_proj.weight"][1]
        for i, edge in enumerate(
            (0, -3e-8, 2.9e-8, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, 2047.9, -65519)
        ):
            values[i] = edge
        write_tensors(path, tensors)
        self.deeppipe("import", "--from=half.export", "--out=edges")
        whole = {
            k: v.clone()
            for k, v in load_file(self.export("edges", "--format=transformers")).items()
        }
        for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            halved = load_file(self.export("edges", "--format=transformers", f"--dtype={name}"))
            torch.testing.assert_close(
                halved, {k: v.to(dtype) for k, v in whole.items()}, rtol=0, atol=0
            )

    def test_a_tag_chooses_the_language(self):
        self.prepare("ways", "--langs=de-en", "--both_directions")
        self.train("tagged", "--data=ways")
        opened = self.exported("tagged", "Seq2SeqLM")
        card = (self.folder / "tagged.export/README.md").read_text()
        for language in ("de", "en"):
            self.assertIn(f"`<2{language}>`", card)
            theirs = self.greedy(*opened, [f"<2{language}> {text}" for text in SOURCES])
            self.assertEqual(theirs, self.our_greedy("tagged", f"--to={language}"))

    def test_the_tokeniser_gives_sentencepieces_ids(self):
        texts = [*SOURCES, "", "a\u00a0b\u00a0", "\uff21\ufb01 \u732b\u732b <0x41> 1,5 \U0001f600"]
        messy = [
            f" \ufeff{unicodedata.normalize('NFD', text).replace(' ', chr(9) + ' ')}\r"
            for text in texts
        ]
        kinds = [
            {"model_type": "unigram", "normalization_rule_name": "identity", "byte_fallback": True},
            {"model_type": "unigram", "bos_id": -1, "eos_id": -1},
            {"model_type": "bpe"},
        ]
        for number, kind in enumerate(kinds):
            run = f"pieces{number}"
            with (self.folder / "own.model").open("wb") as file:
                sentencepiece.SentencePieceTrainer.train(
                    sentence_iterator=iter(SOURCES + TARGETS),
                    model_writer=file,
                    minloglevel=2,
                    vocab_size=340 if "byte_fallback" in kind else 90,
                    hard_vocab_limit=False,
                    **kind,
                )
            self.deeppipe(
                "prepare", "--train=train", "--langs=de-en", "--spm=own.model", f"--out={run}.data"
            )
            self.train(run, f"--data={run}.data", "train.steps=3")
            model, tokenizer = self.exported(run, "Seq2SeqLM", stock="bos_id" not in kind)
            pieces = sentencepiece.SentencePieceProcessor(str(self.folder / "own.model"))
            expected = [[*ids, model.config.eos_token_id] for ids in pieces.encode(texts)]
            self.assertEqual(tokenizer(messy).input_ids, expected, kind)
            torch.testing.assert_close(
                self.scores(model, tokenizer), self.our_scores(run), rtol=1e-5, atol=0
            )


class CTranslate2Test(ExportCase):
    def convert(self, run, *flags, status=0):
        out = self.folder / f"{run}.fast{len(flags)}"
        script = [sys.executable, "tools/to_ctranslate2.py", f"--model={self.export(run).parent}"]
        done = subprocess.run([*script, f"--out={out}", *flags], capture_output=True, text=True)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stderr if status else out

    def test_translators_score_and_translate_as_ours_do(self):
        deep = ("model.encoder_layers=40", "model.decoder_layers=30")
        other = ("model.norm=pre_ln", "model.activation=gelu", "model.share_embeddings=false")
        for run, keys in (("deepnorm", deep), ("pre_ln", other)):
            self.train(run, *keys)
            folder = self.convert(run)
            pieces = sentencepiece.SentencePieceProcessor(str(folder / "spm.model"))
            sources, targets = (pieces.encode(side, out_type=str) for side in (SOURCES, TARGETS))
            exact = ctranslate2.Translator(str(folder))
            rough = ctranslate2.Translator(str(self.convert(run, "--quantization=int8")))
            fp32, int8 = (
                torch.tensor([sum(one.log_probs) for one in each.score_batch(sources, targets)])
                for each in (exact, rough)
            )
            torch.testing.assert_close(fp32.double(), self.our_scores(run), rtol=0, atol=1e-3)
            self.assertTrue(rough.compute_type.startswith("int8"))
            self.assertAlmostEqual(float(int8.sum() / fp32.sum()), 1, delta=0.05)
            found = exact.translate_batch(sources, beam_size=1, max_decoding_length=MOST_PIECES)
            self.assertEqual(
                [pieces.decode(one.hypotheses[0]).strip() for one in found], self.our_greedy(run)
            )
        self.assertIn("not empty", self.convert(run, status=2))

    def test_a_thousand_layers_convert_and_every_matrix_is_quantised(self):
        self.train("deep", "model.encoder_layers=500", "model.decoder_layers=500", "train.steps=0")
        folders = self.convert("deep"), self.convert("deep", "--quantization=int8")
        files = [(folder / "model.bin").read_bytes() for folder in folders]
        tables = 1  # The shared embeddings are stored once.
        self.assertEqual(
            [file.count(b"/weight_scale\0") for file in files], [0, 500 * (4 + 7) + tables]
        )

    def test_a_language_model_of_any_norm_scores_as_ours_does(self):
        for norm in STOCK_NORMS:
            self.train(norm + ".lm", *LANGUAGE_MODEL, f"model.norm={norm}", "train.steps=30")
            self.assert_language_model_agrees(norm + ".lm")

    def assert_language_model_agrees(self, run):
        folder = self.convert(run)
        pieces = sentencepiece.SentencePieceProcessor(str(folder / "spm.model"))
        eos = json.loads((folder / "config.json").read_text())["eos_token"]
        texts = [[eos, *text, eos] for text in pieces.encode(TARGETS, out_type=str)]
        theirs = [
            sum(one.log_probs) for one in ctranslate2.Generator(str(folder)).score_batch(texts)
        ]
        ours = self.our_scores(run, translator=False)
        torch.testing.assert_close(torch.tensor(theirs).double(), ours, rtol=0, atol=1e-3)

    def test_what_it_cannot_do_is_named(self):
        self.train("rezero", "model.norm=rezero", "train.steps=0")
        self.assertIn("rezero", self.convert("rezero", status=2))
        bare = subprocess.run(
            [sys.executable, "-S", "tools/to_ctranslate2.py"], capture_output=True
        )
        self.assertIn(b"pip install ctranslate2", bare.stderr)
