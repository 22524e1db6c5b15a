"""translate and generate."""

import resource
import subprocess

from harness import DEEPPIPE, Case

LEARNS = ["model.encoder_layers=1", "model.decoder_layers=2", "model.hidden=48", "model.ffn=96"]
LEARNS += ["model.dropout=0", "model.attention_dropout=0", "train.label_smoothing=0"]
LEARNS += ["train.steps=900", "train.microbatches=1", "train.microbatch_tokens=512"]
LEARNS += ["optimizer.lr=0.006", "optimizer.schedule=cosine", "optimizer.warmup_steps=30"]
LEARNS += ["runtime.threads=1"]


class DecodingTest(Case):
    pairs = 2000

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.prepare("data", "--langs=de-en", "--both_directions", "--vocab_size=130")
        cls.train("run", *LEARNS)
        cls.german = (cls.folder / "valid.de").read_text()
        cls.english = (cls.folder / "valid.en").read_text()

    def translate(self, text, *flags, **options):
        return self.deeppipe("translate", "--model=run", "--to=en", *flags, stdin=text, **options)

    def test_one_model_learns_both_directions(self):
        for text, language, expected in (
            (self.german, "en", self.english),
            (self.english, "de", self.german),
        ):
            lines = self.translate(text, f"--to={language}").stdout.splitlines()
            right = sum(a == b for a, b in zip(lines, expected.splitlines(), strict=True))
            self.assertGreaterEqual(right, 6, lines)
        self.assertEqual(set(self.lines("run")[-1]["valid_nll_by_pair"]), {"de-en", "en-de"})

    def test_the_output_is_the_same_on_any_ranks(self):
        flags = ["--input=valid.de", "--beam=3", "train.microbatch_tokens=64"]
        alone = self.translate("", *flags).stdout
        self.assertEqual(self.translate("", *flags, ranks=3).stdout, alone)
        self.assertEqual(self.translate(self.german, *flags[1:], ranks=2).stdout, alone)

    def test_a_search_that_joins_a_running_batch_gives_its_usual_translation(self):
        alone = self.translate(self.german, "--nbest=2").stdout.splitlines()
        expected = [line.split("\t")[2] for line in alone] * 20
        for ranks in (1, 3):
            flags = ["--nbest=2", "train.microbatch_tokens=96"]
            lines = self.translate(self.german * 20, *flags, ranks=ranks).stdout.splitlines()
            self.assertEqual([line.split("\t")[2] for line in lines], expected)

    def test_one_line_comes_out_for_each_line_in(self):
        line = self.german.splitlines()[0]
        expected = self.translate(line + "\n").stdout
        messy = line.replace(" ", "\u2028", 1).replace(" ", "\r", 1)
        text = f"\ufeff{messy}\r\n\n \t\n{'Hund ' * 300}\n{line}"
        result = self.translate(text, "--max_tokens=60")
        lines = [each + "\n" for each in result.stdout.split("\n")[:-1]]
        self.assertEqual(lines[:3] + lines[4:], [expected, "\n", "\n", expected])

    def test_a_paragraph_is_translated_to_its_end(self):
        alone = self.translate(self.german).stdout.splitlines() * 12
        for count in (5, 144):
            paragraph = " ".join((self.german.splitlines() * 12)[:count])
            self.assertEqual(self.translate(paragraph).stdout, " ".join(alone[:count]) + "\n")

    def test_no_output_is_empty_and_those_that_are_cut_are_counted(self):
        self.train("fresh", *LEARNS, "train.steps=20")
        lines = self.translate(self.german, "--model=fresh", "--length_penalty=0").stdout
        self.assertTrue(all(lines.splitlines()), lines)
        self.assertEqual(self.translate(self.german).stderr.count("warning"), 0)
        self.assertIn("12 line(s) was cut", self.translate(self.german, "--max_tokens=3").stderr)

    def test_a_short_line_may_have_a_long_translation(self):
        long = " ".join(self.english.splitlines()[:3])
        (self.folder / "brief.tsv").write_text(f"ja\t{long}\nnein\tno\n")
        self.deeppipe("prepare", "--train=brief", "--langs=de-en", "--vocab_size=50", "--out=brief")
        self.train("wordy", *LEARNS, "--data=brief", "train.steps=300")
        self.assertEqual(self.translate("ja", "--model=wordy").stdout, long + "\n")

    def test_the_cache_is_sized_to_the_input(self):
        self.train("deep", "model.encoder_layers=500", "model.decoder_layers=500", "train.steps=0")

        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, 200 << 20))

        self.translate(
            "der Hund", "--model=deep", "--max_tokens=20", "runtime.threads=1", preexec_fn=cap
        )

    def test_a_line_is_answered_before_the_next_is_read(self):
        arguments = [DEEPPIPE, "translate", "--model=run", "--to=en"]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            arguments, cwd=self.folder, stdin=pipe, stdout=pipe, text=True
        ) as job:
            for line in self.german.splitlines()[:2]:
                print(line, file=job.stdin, flush=True)
                self.assertEqual(job.stdout.readline(), self.translate(line).stdout)
        self.assertEqual(job.returncode, 0)

    def test_a_missing_or_unknown_language_lists_the_models(self):
        for flags in ([], ["--to=fr"]):
            self.assert_refused(["translate", "--model=run", *flags], "--to", "en, de")

    def test_text_that_is_not_utf8_is_refused_after_the_lines_before_it(self):
        (self.folder / "latin").write_bytes("der Hund\nträgt\n".encode("latin-1"))
        arguments = ["translate", "--model=run", "--to=en", "--input=latin"]
        self.assertEqual(self.assert_refused(arguments, "latin:2", "iconv").stdout.count("\n"), 1)

    def test_a_language_model_continues_a_prompt(self):
        self.prepare("english", "--langs=en")
        self.train("lm", *LEARNS, "--data=english", "model.encoder_layers=0", "train.steps=150")
        generate = ["generate", "--model=lm", "--prompt=my brother looks"]
        text = self.deeppipe(*generate).stdout
        self.assertRegex(text, r"^my brother looks for .*\n$")
        self.assertEqual(self.deeppipe(*generate, ranks=2).stdout, text)
        self.assertTrue(self.deeppipe(*generate, "--prompt=").stdout.strip())
        self.assertRegex(self.deeppipe(*generate, "--prompt=my 猫  looks").stdout, "^my 猫  looks")
        score = ["score", "--model=lm", "--tgt=valid.en"]
        self.assertEqual(
            self.deeppipe(*score, "--src=valid.de").stdout, self.deeppipe(*score).stdout
        )
        self.assert_refused(["translate", "--model=lm"], "generate")
        self.assert_refused(["generate", "--model=run", "--prompt=x"], "translate")
