"""What release 7bd0128 stored still opens. The expected numbers are those that it printed."""

import shutil
from pathlib import Path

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

    def test_a_deeper_one_scores_as_it_did_and_trains_on_at_the_present_rates(self):
        self.open("deep_v1")
        self.assert_close(self.scores(), [-8.084906, -5.062377, -32.460883])
        loss, norm, next_loss, _ = self.resume(CORPUS, 200)
        self.assert_close([loss, norm], [1.277557, 0.699443])
        # Its seven layers now learn more slowly, so the next step is only near the old one.
        self.assertAlmostEqual(next_loss, 1.28635, delta=0.002)
