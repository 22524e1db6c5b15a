"""The Llama block computes what transformers' does, and its models go in and out."""

import gzip
import json
import shutil

import pyarrow.parquet
import torch
import transformers
from documents import llmc, random_documents, toy_documents, write_jsonl
from harness import NORMS
from llama_case import VOCABULARY, PeerCase, log_probability, our_name, tokenize
from safetensors.torch import load_file

DOCUMENTS = random_documents([150, 7, 40, 1, 99, 60], VOCABULARY)
FRAMED = [[2, *ids, 2] for ids in DOCUMENTS]


class SmallTest(PeerCase):
    def test_training_through_three_ranks_follows_transformers(self):
        self.prepare_tokens("tokens", DOCUMENTS, VOCABULARY)
        (self.folder / "recipe.txtpb").write_text("""
            train { microbatches: 3 sequence_tokens: 160 precision: "fp32" }
            optimizer { lr: 0.003 warmup_steps: 0 beta2: 0.95 weight_decay: 0.1 clip_norm: 1 }
            pipeline { schedule: "interleaved" }
            runtime { device: "cpu" peak_tflops: 0.1 }""")
        grouped = {"num_key_value_heads": 2, "rope_theta": 300, "tie_word_embeddings": True}
        for name, settings in (("plain", {}), ("grouped", grouped)):
            model = self.save_llama(name, **settings)
            self.deeppipe("import", f"--from={name}", f"--out={name}.in")
            train = [
                "train",
                "--config=recipe.txtpb",
                "--data=tokens",
                f"train.init_from={name}.in",
                f"--out={name}.run",
            ]
            self.deeppipe(*train, "train.steps=1", f"--gradients={name}.st", ranks=3)
            self.deeppipe(*train, "train.steps=10", ranks=3)
            gradients = load_file(self.folder / f"{name}.st")
            groups = [
                {"params": [w for w in model.parameters() if w.dim() == dim], "weight_decay": decay}
                for dim, decay in ((1, 0), (2, 0.1))
            ]
            optimizer = torch.optim.AdamW(groups, 0.003, (0.9, 0.95))
            self.assertEqual(len(lines := self.lines(f"{name}.run")), 10)
            for line in lines:
                optimizer.zero_grad()
                loss = -sum(log_probability(model, ids) for ids in FRAMED) / line["target_tokens"]
                loss.backward()
                self.assertAlmostEqual(line["loss"], loss.item(), delta=1e-4)
                for key, weight in model.named_parameters() if line["step"] == 1 else ():
                    self.assertLess(
                        (gradients[our_name(key)] - weight.grad).norm(),
                        1e-4 * weight.grad.norm(),
                        key,
                    )
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
            self.assert_greedy_agrees(
                f"{name}.run", self.open(f"{name}.run"), [[2], DOCUMENTS[0]], 20, ranks=2
            )

    def test_exports_of_every_norm_compute_what_we_do(self):
        lines = random_documents([111, 9], 290)
        for number, (norm, qk_norm, kind) in enumerate(
            [
                ("pre_ln", "false", "LlamaForCausalLM"),
                ("pre_ln", "true", "Qwen3ForCausalLM"),
                ("deepnorm", "true", "DeepNetForCausalLM"),
                *((norm, "false", "DeepNetForCausalLM") for norm in NORMS if norm != "pre_ln"),
            ]
        ):
            keys = [
                f"model.norm={norm}",
                f"model.qk_norm={qk_norm}",
                "model.rope_theta=77",
                "model.norm_eps=0.001",
            ]
            self.train(run := f"norm{number}", *keys, "train.steps=10", "optimizer.lr=0.02")
            with self.subTest(keys):
                model = self.open(run, stock=norm == "pre_ln")
                self.assertEqual(type(model).__name__, kind)
                self.assert_scores_agree(run, model, lines)
                self.assert_greedy_agrees(run, model, lines[1:], 8)

    def test_the_exported_tokeniser_and_ours_keep_any_text(self):
        self.train("text", "model.norm=pre_ln", "train.steps=0", "train.sequence_tokens=600")
        model = self.open("text")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder / "text.export")
        texts = [*toy_documents(2, 5), "  def\r\n\n\n\t  apple \u00a0 e\u0301 \u732b\x1b\0  "]
        write_jsonl(self.folder / "texts.jsonl", texts)
        for text, (score, count) in zip(
            texts, self.scores("text", "--tgt=texts.jsonl"), strict=True
        ):
            ids = tokenizer(text).input_ids
            self.assertEqual(tokenizer.decode(ids, skip_special_tokens=True), text)
            self.assertEqual(len(ids), count)
            self.assertAlmostEqual(log_probability(model, [*ids, 2]).item() / score, 1, places=5)

    def test_a_model_that_is_tuned_with_another_end_of_sentence_leaves_with_both(self):
        self.save_llama("ends")
        self.deeppipe("import", "--from=ends", "--out=ends.in")
        (self.folder / "ends.bin").write_bytes(llmc(DOCUMENTS))
        flags = ["--train=ends.bin", f"--vocab_size={VOCABULARY}", "--eos=77", "--out=ends.data"]
        self.deeppipe("prepare", "--tokens", *flags)
        self.deeppipe(
            "train",
            "--data=ends.data",
            "--out=ends.run",
            "train.init_from=ends.in",
            "train.steps=0",
        )
        model = self.open("ends.run")
        self.assertEqual(
            [model.config.eos_token_id, model.generation_config.eos_token_id], [[77, 2]] * 2
        )

    def test_another_architecture_or_a_setting_that_we_lack_is_refused_by_name(self):
        self.save_llama("changed")
        config = json.loads((path := self.folder / "changed/config.json").read_text())
        for change, word in [
            ({"model_type": "gpt2"}, "gpt2"),
            ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
            ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
            ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
            ({"is_causal": False}, "is_causal"),
            ({"layer_types": ["full_attention"] * 5 + ["sliding_attention"]}, "layer_types/5"),
            ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
            ({"max_position_embeddings": "long"}, "max_position_embeddings"),
            ({"eos_token_id": [2, VOCABULARY]}, "eos_token_id"),
            ({"attention_bias": True}, "attention_bias"),
            ({"hidden_act": "gelu"}, "hidden_act"),
            ({"head_dim": 16}, "q_proj"),
            ({"num_hidden_layers": 5}, "model.layers.5"),
            ({"tie_word_embeddings": True}, "tie_word_embeddings"),
            ({"hidden_size": "wide"}, "hidden_size"),
        ]:
            path.write_text(json.dumps(config | change))
            with self.subTest(change):
                self.assert_refused(["import", "--from=changed", "--out=refused"], word)


class SmolLm2Test(PeerCase):
    """A public model, which is downloaded by its name."""

    NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @classmethod
    def fill_folder(cls):
        from huggingface_hub import snapshot_download

        cls.original = snapshot_download(
            cls.NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
        cls.tokenizer = transformers.AutoTokenizer.from_pretrained(cls.original)
        cls.deeppipe("import", f"--from={cls.original}", "--out=smol")

    def test_it_scores_and_writes_as_in_transformers_and_leaves_with_its_own_weights(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.original, dtype=torch.float32
        )
        with open("LICENSE") as text:
            ids = self.tokenizer(text.read()).input_ids[:2048]
        self.assertEqual(len(ids), 2048)
        self.assert_scores_agree("smol", model, [ids])
        self.assert_greedy_agrees(
            "smol", model, [self.tokenizer("def fibonacci(n):\n").input_ids], 16
        )
        exported = self.open("smol")
        torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
        self.assertEqual(exported.config.bos_token_id, model.config.bos_token_id)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder / "smol.export")
        self.assertEqual(tokenizer.chat_template, self.tokenizer.chat_template)
        shutil.rmtree(self.folder / "smol.export")

    def test_fine_tuning_on_tokens_from_every_kind_of_file_lowers_its_loss(self):
        texts = [*toy_documents(11, 1), "<|im_end|> is only text here"]
        (text := self.folder / "text").mkdir()
        (text / "a.txt").write_bytes(texts[0].encode("utf-8-sig"))
        write_jsonl(self.folder / "records", texts[1:5])
        (text / "b.jsonl.gz").write_bytes(gzip.compress((self.folder / "records").read_bytes()))
        with pyarrow.output_stream(str(text / "c.txt.zst")) as file:
            file.write(texts[5].encode())
        pyarrow.parquet.write_table(pyarrow.table({"text": texts[6:]}), text / "d.parquet")
        done = tokenize(self.folder, self.original, "text", "train.bin")
        self.assertEqual(done.returncode, 0, done.stderr)
        tokens = torch.frombuffer(
            bytearray((self.folder / "train.bin").read_bytes()[1024:]), dtype=torch.uint16
        ).tolist()
        self.assertEqual(
            self.tokenizer.decode(tokens), "".join(f"{text}<|im_end|>" for text in texts)
        )
        self.assertEqual(tokens.count(2), len(texts))

        self.deeppipe("prepare", *done.stdout.split(), "--out=data")
        keys = ["train.init_from=smol", "train.sequence_tokens=64", "train.microbatch_tokens=64"]
        self.deeppipe(
            "train",
            "--data=data",
            "--out=tuned",
            *keys,
            "train.microbatches=1",
            "train.steps=3",
            "optimizer.warmup_steps=0",
            "optimizer.lr=1e-4",
        )
        held_out = [2, *self.tokenizer(toy_documents(1, 7)[0]).input_ids[:40]]
        before = self.scores("smol", self.write_ids("ids", [held_out]))[0][0]
        self.assertGreater(log_probability(self.open("tuned"), held_out).item(), before + 5)
        self.assertTrue((self.folder / "tuned.export/tokenizer.json").exists())
