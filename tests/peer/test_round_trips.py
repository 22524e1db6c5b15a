"""A model is the same model after it has come in or gone out, with its tokeniser and its window."""

import json
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import ctranslate2
import sentencepiece
import tokenizers
import torch
import transformers
from documents import llmc, random_documents, stored_tokens, write_jsonl
from llama_case import VOCABULARY, PeerCase, log_probability, tokenize

DOCUMENTS = random_documents([30, 7, 40], VOCABULARY)
BOS = 1


def save_tokenizer(folder):
    """Its words are w3, w4 and so on, and it starts each text as Llama 3's does."""
    words = {"<unk>": 0, "<s>": BOS, "</s>": 2} | {f"w{i}": i for i in range(3, VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    steps = tokenizers.processors
    start = steps.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.post_processor = steps.Sequence([steps.ByteLevel(), start])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)


class ImportedTest(PeerCase):
    def edit(self, path, **changes):
        path = self.folder / path
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def imported(self, name):
        self.deeppipe("import", f"--from={name}", f"--out={name}.in")
        return f"{name}.in"

    def test_it_trains_and_validates_with_its_tokenisers_start_of_text(self):
        model = self.save_llama("opens")
        save_tokenizer(self.folder / "opens")
        with torch.no_grad():
            nats = -sum(log_probability(model, [BOS, *ids, 2]) for ids in DOCUMENTS)
        nll = nats.item() / sum(len(ids) + 1 for ids in DOCUMENTS)
        keys = ("--data=tokens", f"train.init_from={self.imported('opens')}", "optimizer.lr=0")
        for run, start in (("without", []), ("with", [BOS])):
            shutil.rmtree(self.folder / "tokens", ignore_errors=True)
            self.prepare_tokens("tokens", [[*start, *ids] for ids in DOCUMENTS], VOCABULARY)
            for steps in (1, 2):
                self.deeppipe(
                    "train",
                    f"--out={run}",
                    *keys,
                    f"train.steps={steps}",
                    "train.precision=fp32",
                    ranks=steps,
                )
                for key in ("nll", "valid_nll"):
                    self.assertAlmostEqual(self.lines(run)[-1][key], nll, delta=1e-5)
        self.prepare_tokens("mixed", [DOCUMENTS[0], [BOS, *DOCUMENTS[1]]], VOCABULARY)
        self.assert_refused(["train", "--out=mixed.run", *keys, "--data=mixed"], "only some")

    def test_it_stops_where_transformers_does(self):
        model = self.save_llama("stops")
        start = torch.tensor([[5, 6]])
        free = model.generate(start, max_new_tokens=12, eos_token_id=[], pad_token_id=0)[0].tolist()
        for number, (in_config, ends) in enumerate(
            [(2, [2, free[7]]), (2, free[5]), (free[3], None), ([2, free[6]], "no file")]
        ):
            shutil.copytree(self.folder / "stops", self.folder / (name := f"stops{number}"))
            self.edit(f"{name}/config.json", eos_token_id=in_config)
            (generation := self.folder / name / "generation_config.json").unlink()
            if ends != "no file":
                generation.write_text(json.dumps({"eos_token_id": ends, "do_sample": False}))
            theirs = transformers.AutoModelForCausalLM.from_pretrained(self.folder / name)
            self.assert_greedy_agrees(run := self.imported(name), theirs, [[5, 6]], 12, ranks=2)
            self.assert_greedy_agrees(run, self.open(run), [[5, 6]], 12)

    def test_both_formats_give_back_all_that_came_in(self):
        self.save_llama("whole", max_position_embeddings=300, eos_token_id=[2, 7])
        save_tokenizer(self.folder / "whole")
        self.edit("whole/generation_config.json", max_time=float("inf"))
        self.edit("whole/config.json", rope_scaling={"rope_type": "default", "rope_theta": 50})
        original = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "whole")
        run = self.imported(self.export(self.imported("whole")).parent.name)
        self.assert_scores_agree(run, original, DOCUMENTS)
        model = self.open(run)
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
        for key in ("bos_token_id", "eos_token_id", "max_position_embeddings", "rope_parameters"):
            self.assertEqual(getattr(model.config, key), getattr(original.config, key))
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            self.assertEqual(
                *((self.folder / f / name).read_bytes() for f in ("whole", f"{run}.export"))
            )
        (self.folder / "other.bin").write_bytes(llmc([[4, 9, 5]]))
        flags = ("--train=other.bin", f"--vocab_size={VOCABULARY}", "--eos=9", "--out=other")
        self.deeppipe("prepare", "--tokens", *flags)
        self.deeppipe("train", "--data=other", f"--out={run}", "train.steps=1")
        tuned = self.open(self.imported(self.export(run).parent.name))
        self.assertEqual(tuned.generation_config.eos_token_id, [9, 2, 7])
        self.assertEqual(tuned.config.max_position_embeddings, 300)

    def test_the_script_reads_the_documents_that_prepare_does(self):
        save_tokenizer(self.folder / "words")
        (text := self.folder / "text/a").mkdir(parents=True)
        (text / "0.txt").write_text("w3 w4\n<|endoftext|>\nw5\n<|endoftext|>\n")
        (text / "1.jsonl").write_text(json.dumps({"text": "w6 \ud83d", "n": float("nan")}))
        # This frame asks for a window of 2 GiB, as `zstd --long=31` does in a pipe.
        frame = b"\x28\xb5\x2f\xfd\0\xa8" + struct.pack("<I", 3 << 3 | 1)[:3] + b"w7 "
        (text / "2.txt.zst").write_bytes(frame * 2)
        (text.parent / "link").symlink_to("a")
        done = tokenize(self.folder, "words", "text", "text.bin")
        self.assertEqual(done.returncode, 0, done.stderr)
        self.deeppipe("prepare", *done.stdout.split(), "--out=by_script")
        self.assertEqual(
            stored_tokens(self.folder / "by_script"), [3, 4, 2, 5, 2, 6, 0, 2, 7, 7, 2]
        )
        done = self.deeppipe(
            "prepare", "--documents", "--train=text", "--vocab_size=300", "--out=own"
        )
        self.assertIn("4 document(s) from 3 file(s)", done.stdout)
        (text / "2.txt.zst").write_bytes(frame + frame[:-1])
        self.assertIn("cut off", tokenize(self.folder, "words", "text", "text.bin").stderr)


class ExportedTest(PeerCase):
    def test_the_window_is_the_one_that_was_trained(self):
        for block, norm in (("llama", "pre_ln"), ("llama", "deepnorm"), ("deepnet", "deepnorm")):
            keys = (f"model.block={block}", f"model.norm={norm}", "model.kv_heads=4")
            self.train(run := block + norm, *keys, "train.sequence_tokens=600", "train.steps=1")
            model = self.open(run, stock=(block, norm) != ("llama", "deepnorm"))
            settings = json.loads((self.folder / f"{run}.export/tokenizer_config.json").read_text())
            self.assertEqual(
                [model.config.max_position_embeddings, settings["model_max_length"]], [600] * 2
            )

    def test_the_tokeniser_cuts_runs_of_one_character_as_sentencepiece_does(self):
        draw = random.Random(1)
        lines = Path("LICENSE").read_text().splitlines()

        def document(count):
            parts = (
                f"{draw.choice(lines)}\n{draw.choice('-*= ') * draw.randrange(60)}\n"
                for _ in range(count)
            )
            return "".join(parts)

        write_jsonl(self.folder / "runs.jsonl", [document(50) for _ in range(20)])
        self.deeppipe(
            "prepare", "--documents", "--train=runs.jsonl", "--vocab_size=700", "--out=runs"
        )
        self.train("ruled", "--data=runs", "model.norm=pre_ln", "train.steps=0")
        folder = self.export("ruled", "--format=transformers").parent
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        pieces = sentencepiece.SentencePieceProcessor(str(self.folder / "runs/spm.model"))
        for text in (document(5), document(100) + "\t\u732b", document(3000)):
            self.assertTrue(tokenizer(text, verbose=False).input_ids[1:] == pieces.encode(text))

    def test_ctranslate2s_own_converter_takes_a_llama(self):
        self.train("fast", "model.norm=pre_ln")
        folder = self.export("fast", "--format=transformers").parent
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers"]
        subprocess.run(
            [*converter, "--model", folder, "--output_dir", self.folder / "ct2"],
            check=True,
            capture_output=True,
        )
        ids = [2, *random_documents([30], 290)[0]]
        tokens = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids)
        theirs = ctranslate2.Generator(str(self.folder / "ct2")).score_batch([tokens])[0].log_probs
        self.assertAlmostEqual(
            sum(theirs), self.scores("fast", self.write_ids("ids", [ids]))[0][0], 2
        )

    def test_sixty_pre_ln_layers_leave_in_bf16_and_sixty_of_deepnorm_do_not(self):
        self.train("half", "model.norm=pre_ln", "model.decoder_layers=60")
        folder = self.export("half", "--format=transformers", "--dtype=bf16").parent
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        ids = random_documents([101], 290)[0]
        ours = self.scores("half", self.write_ids("ids", [ids]))[0][0]
        self.assertAlmostEqual(log_probability(model, ids).item() / 100, ours / 100, delta=0.01)
        self.train("full", "model.decoder_layers=60", "train.steps=0")
        export = ["export", "--model=full", "--out=no", "--format=transformers", "--dtype=bf16"]
        self.assert_refused(export, "deepnorm", "120 sublayers")
