"""Each version of each format still opens. The expected numbers are those of its own build."""

import json
import shutil
from pathlib import Path

from documents import llmc
from harness import FolderCase

STORED = Path(__file__).resolve().with_name("stored")
CORPUS = STORED.parents[1] / "data/corpus_v1"
# Other processors add in another order.
TOLERANCE = 1e-4


class StoredTest(FolderCase):
    folder_for_each_test = True

    def open(self, name):
        shutil.copytree(STORED / name, self.folder / "old")

    def assert_close(self, values, expected):
        for value, wanted in zip(values, expected, strict=True):
            self.assertAlmostEqual(value, wanted, delta=TOLERANCE, msg=values)

    def scores(self):
        (self.folder / "source").write_text("ja bitte\nnein danke\nja bitte\n")
        (self.folder / "target").write_text("yes please\nno thanks\nno thanks\n")
        printed = self.deeppipe("score", "--model=old", "--src=source", "--tgt=target").stdout
        return [float(line.split()[0]) for line in printed.splitlines()]

    def resume(self, data, steps):
        """The loss and the gradient's norm of two more steps. The second needs Adam's moments."""
        self.deeppipe("train", f"--data={data}", "--out=old", f"train.steps={steps + 2}")
        return [line[key] for line in self.lines("old")[-2:] for key in ("loss", "grad_norm")]

    def test_a_run_and_its_export_keep_their_weights(self):
        expected = (STORED / "export_v1/model.safetensors").read_bytes()
        self.open("run_v1")
        self.assertEqual(self.export("old").read_bytes(), expected)
        self.deeppipe("import", f"--from={STORED}/export_v1", "--out=imported")
        self.assertEqual(self.export("imported").read_bytes(), expected)
        self.assert_close(self.resume("synthetic", 2), [2.490495, 0.748954, 2.461619, 0.876693])

    def test_a_translator_translates_scores_and_trains_on_as_it_did(self):
        self.open("translator_v1")
        translated = self.deeppipe("translate", "--model=old", stdin="ja bitte\nnein danke\n")
        self.assertEqual(translated.stdout, "yes please\nno thanks\n")
        self.assert_close(self.scores(), [-1.208142, -0.842590, -16.730014])
        self.assert_close(self.resume(CORPUS, 150), [0.684741, 0.138383, 0.684413, 0.182976])

    def test_a_llama_scores_writes_and_trains_on_its_documents_with_its_own_settings(self):
        self.open("llama_v1")
        self.deeppipe("import", f"--from={STORED}/llama_export_v1", "--out=imported")
        (self.folder / "ids").write_text("5 9 7 12 6 30\n")
        for model in ("--model=old", "--model=imported"):
            self.assert_close(
                [float(self.deeppipe("score", model, "--ids=ids").stdout.split()[0])], [-39.899198]
            )
            text = self.deeppipe("generate", model, "--prompt=def total", "--max_tokens=12").stdout
            self.assertEqual(text, "def total(apple):\n    if index:\n\n")
        self.assert_close(
            self.resume(STORED / "text_v2", 60), [0.449239, 0.495329, 0.451779, 0.810228]
        )
        config = (self.folder / "old/config.txtpb").read_text()
        for line in ('start: "paper"', "warmup_steps: 0", "clip_norm: 0"):
            self.assertIn(line, config)

    def test_an_imported_llama_gains_what_its_kept_files_say_and_takes_any_seed(self):
        self.open("imported_v1")
        config = json.loads(self.export("old").with_name("config.json").read_text())
        self.assertEqual(
            [config[key] for key in ("bos_id", "ends", "window")], [1, {"ids": [2, 7]}, 40]
        )
        self.deeppipe("train", "--data=synthetic", "--out=old", "train.seed=7", "train.steps=1")
        self.assertNotIn("changed_keys", self.lines("old")[0])

    def test_a_run_that_started_from_one_keeps_opening_its_documents_as_it_did(self):
        self.open("tuned_v1")
        (self.folder / "text.bin").write_bytes(llmc([[5, 6, 7], [8, 9]]))
        flags = ("--train=text.bin", "--vocab_size=12", "--eos=2", "--out=data")
        self.deeppipe("prepare", "--tokens", *flags)
        self.assert_close(self.resume("data", 20), [0.297217, 0.385183, 0.277826, 0.281309])

    def test_a_mixture_with_chats_goes_on_under_muon_from_its_place(self):
        self.open("muon_v2")
        (self.folder / "text.bin").write_bytes(llmc([[5, 6, 7, 4, 4, 9, 3], [8, 9, 11]]))
        flags = ("--train=text.bin", "--vocab_size=12", "--eos=2", "--out=data")
        self.deeppipe("prepare", "--tokens", *flags)
        loss, norm, next_loss, _ = self.resume(f"{STORED}/chats_v3,data", 5)
        self.assert_close([loss, norm], [2.435852, 1.607446])
        # Muon's products are in bf16, whose rounding differs more between processors.
        self.assertAlmostEqual(next_loss, 2.299794, delta=1e-3)
        self.assertEqual([line["tokens_by_data"] for line in self.lines("old")], [[5, 0], [2, 6]])

    def test_a_deeper_one_scores_as_it_did_and_trains_on_at_the_present_rates(self):
        self.open("deep_v1")
        self.assert_close(self.scores(), [-8.084906, -5.062377, -32.460883])
        loss, norm, next_loss, _ = self.resume(CORPUS, 200)
        self.assert_close([loss, norm], [1.277557, 0.699443])
        # Its seven layers now learn more slowly, so the next step is only near the old one.
        self.assertAlmostEqual(next_loss, 1.28635, delta=0.002)
