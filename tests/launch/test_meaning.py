"""A model means the same after fine-tuning and after an import, or is refused."""

import array
import json
import shutil
import struct

from harness import Case, read_tensors, write_tensors

SMALL = ("model.encoder_layers=1", "model.decoder_layers=1")


class TagsTest(Case):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        for language in ("fr", "cs"):
            for subset in ("train", "valid"):
                shutil.copy(cls.folder / f"{subset}.de", cls.folder / f"{subset}.{language}")
        cls.prepare("first", "--langs=en-de,en-fr")
        cls.train("tagged", "--data=first", *SMALL)

    def scores(self, run, *flags):
        files = ("--src=valid.en", "--tgt=valid.de")
        return self.deeppipe("score", f"--model={run}", *files, *flags).stdout

    def tune(self, langs, origin="tagged"):
        """Returns a run that saw the languages, and learnt nothing from them."""
        run = f"{origin}-{langs}"
        corpus = ("--train=train", "--valid=valid", f"--langs={langs}", "--spm=first/spm.model")
        self.deeppipe("prepare", *corpus, f"--out={run}.data")
        keys = (f"--data={run}.data", *SMALL, f"train.init_from={origin}", "optimizer.lr=0")
        for steps in (1, 2):
            self.train(run, *keys, f"train.steps={steps}")
        return run

    def test_a_model_keeps_its_tags_whichever_languages_it_is_tuned_on(self):
        for langs in ("en-fr,en-de", "en-fr"):
            run = self.tune(langs)
            for to in ("--to=de", "--to=fr"):
                self.assertEqual(self.scores(run, to), self.scores("tagged", to))
        self.assertEqual(self.scores(run), self.scores("tagged", "--to=fr"))
        rows = [line.split() for line in self.scores(run).splitlines()]
        nll = -sum(float(row[0]) for row in rows) / sum(int(row[1]) for row in rows)
        self.assertAlmostEqual(self.lines(run)[-1]["valid_nll"], nll, delta=1e-5)

    def test_the_table_grows_by_a_new_tag(self):
        name = "decoder.embed_tokens.weight"
        (rows, width), old = read_tensors(self.export("tagged"))[name]
        for langs in ("en-cs,en-de,en-fr", "en-cs"):
            run = self.tune(langs)
            shape, new = read_tensors(self.export(run))[name]
            self.assertEqual((shape, new[: len(old)]), ([rows + 1, width], old))
            self.assertNotEqual(self.scores(run, "--to=cs"), self.scores(run, "--to=de"))
        self.deeppipe("import", f"--from={run}.export", "--out=again")
        self.assertEqual(self.scores("again"), self.scores(run, "--to=cs"))

    def test_an_import_does_not_guess_that_the_tags_are_unused(self):
        self.addCleanup(shutil.rmtree, self.folder / "tagged.export")
        path = self.export("tagged").with_name("config.json")
        config = json.loads(path.read_text())
        del config["target_languages"]
        path.write_text(json.dumps(config))
        self.assert_refused(["import", "--from=tagged.export", "--out=never"], "target_languages")


class ImportTest(Case):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.train("origin", *SMALL, "train.steps=0")

    def setUp(self):
        shutil.rmtree(self.folder / "origin.export", ignore_errors=True)
        self.weights = self.export("origin")
        self.tensors = read_tensors(self.weights)

    def imported(self, run):
        self.deeppipe("import", "--from=origin.export", f"--out={run}")
        return read_tensors(self.export(run))

    def assert_not_imported(self, *words):
        self.assert_refused(["import", "--from=origin.export", "--out=never"], *words)
        self.assertFalse((self.folder / "never").exists())

    def test_what_would_have_to_be_guessed_is_refused(self):
        path = self.weights.with_name("config.json")
        sound = path.read_text()
        path.write_text(
            sound.replace('"activation"', '"hidden_act"').replace('"norm"', '"norm_type"')
        )
        self.assert_not_imported('"activation"', '"norm"', '"hidden_act"', '"norm_type"')
        path.write_text(json.dumps(json.loads(sound) | {"format_version": "1"}))
        self.assert_not_imported("without quotes")
        path.write_text(sound)
        self.prepare("fewer", "--langs=de-en", "--vocab_size=50")
        self.prepare("others", "--langs=de-en", "--train=valid")
        for corpus in ("fewer", "others"):
            shutil.copy(self.folder / corpus / "spm.model", path.parent)
            self.assert_not_imported("spm.model", "the model's own")

    def test_an_export_is_not_taken_for_a_run(self):
        self.assert_refused(
            self.training("never", "train.init_from=origin.export"), "deeppipe import"
        )

    def test_weights_that_are_not_finite_are_refused(self):
        self.tensors["decoder.layers.0.ffn.fc2.bias"][1][3] = float("inf")
        write_tensors(self.weights, self.tensors)
        self.assert_not_imported("fc2.bias", "not finite")

    def test_a_tied_table_may_be_stored_once_and_the_file_may_be_in_shards(self):
        copies = ("encoder.embed_tokens.weight", "decoder.output_projection.weight")
        names = [name for name in self.tensors if name not in copies]
        self.weights.unlink()
        index = {name: f"part{number % 2}.safetensors" for number, name in enumerate(names)}
        for shard in set(index.values()):
            own = {name: self.tensors[name] for name in names if index[name] == shard}
            write_tensors(self.weights.with_name(shard), own)
        self.weights.with_suffix(".safetensors.index.json").write_text(
            json.dumps({"weight_map": index})
        )
        self.assertTrue(self.imported("sharded") == self.tensors)

    def test_half_precisions_are_widened_exactly(self):
        formats = {
            "F16": (lambda x: struct.pack("<e", x), lambda half: struct.unpack("<e", half)[0]),
            "BF16": (
                lambda x: struct.pack("<f", x)[2:],
                lambda half: struct.unpack("<f", b"\0\0" + half)[0],
            ),
        }
        for dtype, (narrow, widen) in formats.items():
            write_tensors(
                self.weights,
                self.tensors,
                dtype,
                lambda values, narrow=narrow: b"".join(map(narrow, values)),
            )
            for name, (_, values) in self.imported(dtype).items():
                expected = array.array("f", (widen(narrow(x)) for x in self.tensors[name][1]))
                self.assertEqual(values, expected, name)
