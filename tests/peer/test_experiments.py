"""Runs the shipped experiments, shrunk to a few steps of a few layers, and some of a user's own."""

import csv
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from experiments.figures import FIGURES
from experiments.points import read_experiment
from experiments.runs import Run
from harness import DEEPPIPE, PATIENCE_SECONDS, Case

SCRIPT = Path("tools/experiment.py").resolve()
SHRINK = {
    r"layers = \[.*\]": "layers = [1, 2]",
    r"layers = 6\b": "layers = 1",
    r"layers = \d\d+": "layers = 2",
    r"seed = \[.*?\]": "seed = 1",
    r"lr = \[.*?\]": "lr = 1e-3",
    r"train\.steps = \d+": "train.steps = 1",
    r"\{ steps = \d+": "{ steps = 2",
    r"vocab_size = \d+": "vocab_size = 80",
    r", sequence_tokens = \d+": "",
    r"langs = .*": 'langs = "de-en,en-de"',
}
HEAD = """
vocab_size = 80
[base]
model = { hidden = 16, ffn = 16, decoder_layers = 1 }
train = { steps = 20, microbatches = 1 }
"""


class ExperimentTest(Case):
    def experiment(self, out, text, *flags, status=0):
        (self.folder / f"{out}.toml").write_text(text)
        corpus = ["--train=train", "--valid=valid", f"--out={out}", f"--deeppipe={DEEPPIPE}"]
        result = subprocess.run(
            [sys.executable, SCRIPT, f"{out}.toml", *corpus, *flags],
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return result

    def rows(self, out):
        with (self.folder / out / "results.csv").open() as file:
            return list(csv.DictReader(file))

    def words(self, out):
        return "".join(ElementTree.parse(self.folder / out / "plot.svg").getroot().itertext())

    def test_it_keeps_a_users_table_and_trains_again_on_another_corpus(self):
        text = f'figure = "quality"\n{HEAD}\n[[sweeps]]\nname = "One"\nmodel.encoder_layers = 1\n'
        (self.folder / "mine/runs/data/.deeppipe-draft/writing").mkdir(parents=True)
        (table := self.folder / "mine/results.csv").write_text("my own")
        self.assertIn("results.csv", self.experiment("mine", text, status=2).stderr)
        self.assertEqual(table.read_text(), "my own")
        table.unlink()
        losses = []
        for changed, *flags in (
            (text,),
            (text,),
            (text.replace("80", "70"),),
            (text, "--train=valid"),
        ):
            self.experiment("mine", changed, *flags)
            losses.append(self.rows("mine")[0]["valid_nll"])
        self.assertEqual([losses.index(loss) for loss in losses], [0, 0, 2, 3])

    def test_each_shipped_one_gives_a_row_for_each_run_and_a_plot(self):
        for path in Path("examples/experiments").glob("*.toml"):
            self.assertIn(read_experiment(path).figure, FIGURES)
            if path.stem.endswith("_full"):
                continue
            with self.subTest(path.stem):
                text = path.read_text()
                for pattern, small in SHRINK.items():
                    text = re.sub(pattern, small, text)
                self.experiment(path.stem, text)
                rows = self.rows(path.stem)
                wanted = read_experiment(self.folder / f"{path.stem}.toml").points()
                self.assertEqual(len(rows), len(wanted))
                self.assertTrue(all(row["source_gain"] for row in rows))
                self.assertRegex(self.words(path.stem), "validation loss|model update")

    def test_each_row_has_the_figures_of_its_own_settings(self):
        sweep = "[[sweeps]]\nmodel.encoder_layers = [1, 8]\noptimizer.lr = [1e-3, 1e-2]"
        self.experiment("rows", f'figure = "rates"{HEAD}{sweep}')
        rows = self.rows("rows")
        self.assertEqual(len({row["valid_nll"] for row in rows}), 4)
        for number, row in enumerate(rows):
            keys = [f"{key}={value}" for key, value in row.items() if "." in key]
            self.deeppipe("train", "--data=rows/runs/data", f"--out=by_hand{number}", *keys)
            last = self.lines(f"by_hand{number}")[-1]
            for key in ("valid_nll", "valid_nll_baseline", "source_gain"):
                self.assertEqual(float(row[key]), last[key], (key, keys))

    def test_the_best_rate_is_reported_and_flagged_at_the_edge(self):
        sweeps = """
            [[sweeps]]
            name = "inside"
            optimizer.lr = [1e-6, 1e-2, 30]
            train.seed = [1, 2]
            [[sweeps]]
            name = "edge"
            optimizer.lr = [1e-6, 1e-2]
        """
        lines = self.experiment("best", f'figure = "rates"{HEAD}{sweeps}').stdout.splitlines()[-3:]
        self.assertRegex(lines[0], r"^inside: .*source gain .* at 0.01, the best of 3 rates$")
        self.assertRegex(lines[1], r"^edge: .* at 0.01, the best of 2 rates, AT THE EDGE")
        best = [row for row in self.rows("best") if row["best_rate"] == "True"]
        self.assertEqual(
            [(row["optimizer.lr"], row["best_at_edge"]) for row in best],
            [("0.01", "False"), ("0.01", "False"), ("0.01", "True")],
        )

    def test_every_figure_takes_one_language_and_a_sweep_without_layers(self):
        for figure in FIGURES:
            text = f'figure = "{figure}"\nbleu = true{HEAD}[[sweeps]]\ntrain.probe_every = 10'
            text += '\nmodel.norm = "rezero"'
            self.experiment("one", text, "--langs=en")
            (row,) = self.rows("one")
            self.assertEqual((row["source_gain"], row["bleu"]), ("", ""))
            self.assertNotRegex(self.words("one"), "BLEU|source gain")

    def test_a_fault_in_the_file_is_named(self):
        for text, word in (
            ('figure = "curve"\n[[sweeps]]', "curves"),
            ('figure = "curves"\nrank = 2\n[[sweeps]]', "`rank`"),
            ('figure = "update"\n[[sweeps]]', "probe_every"),
            (f'figure = "curves"{HEAD}[[sweeps]]\nlayers = 2', "leave one out"),
            ("figure = ", "wrong.toml"),
        ):
            message = self.experiment("wrong", text, status=2).stderr
            self.assertIn(word, message)
            self.assertNotIn("Traceback", message)

    def test_each_model_has_a_place_of_its_own_when_the_stacks_differ(self):
        def lines(depths):
            runs = []
            for encoder, decoder in depths:
                settings = {"model.encoder_layers": encoder, "model.decoder_layers": decoder}
                line = {"valid_nll": encoder + decoder / 10}
                runs.append(Run("sweep", settings, (encoder, decoder), 1, [line], [], False, None))
            drawn = FIGURES["quality"](runs).axes[0].get_lines()
            return [line.get_xydata().tolist() for line in drawn]

        self.assertEqual(lines([(2, 5), (5, 5), (50, 5)]), [[[2, 2.5], [5, 5.5], [50, 50.5]]])
        crossed = [(encoder, decoder) for encoder in (1, 3) for decoder in (5, 10)]
        self.assertEqual(lines(crossed), [[[5, 1.5], [10, 2]], [[5, 3.5], [10, 4]]])

    def test_only_seeds_make_a_band_and_no_legend_covers_data(self):
        def run(layers, rate, dropout):
            line = {"step": 1, "seconds": 1, "valid_nll": 100 * rate + dropout}
            settings = {"layers": layers, "optimizer.lr": rate, "model.dropout": dropout}
            return Run("sweep", settings, (layers, layers), rate, [line], [], False, None)

        runs = [run(n, rate, p) for n in (1, 2) for rate in (0.01, 0.02) for p in (0, 0.5)]
        for name in ("stability", "quality", "curves", "rates"):
            figure = FIGURES[name](runs)
            figure.draw_without_rendering()
            axes = figure.axes[0]
            drawn = {y for band in axes.collections for _, y in band.get_paths()[0].vertices}
            self.assertEqual(drawn, {1, 1.5, 2, 2.5} if name == "rates" else {1, 1.5}, name)
            legend = axes.get_legend()
            self.assertEqual(len(legend.get_texts()), 2 if name in ("stability", "quality") else 4)
            self.assertFalse(legend.get_window_extent().overlaps(axes.get_window_extent()))
