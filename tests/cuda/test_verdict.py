"""Rehearses the verdict and the tuning run on the SIMT shim and the doubles."""

import json
import os
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import run_deeppipe
from on_doubles import FOLDER, Run, launch


class VerdictCase(unittest.TestCase):
    def verdict(self, settings: Sequence[str], *flags: str) -> tuple[Run, dict[str, Any]]:
        folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
        run = launch(settings, ["verdict", "--tiny", f"--out={folder}", *flags], folder)
        self.assertIn((folder / "verdict.txt").read_text(), run.log)
        parts = json.loads((folder / "verdict.json").read_text())["parts"]
        return run, {part["name"]: part for part in parts}

    def having(self, parts: dict[str, Any], result: str) -> set[str]:
        return {name for name, part in parts.items() if part["result"] == result}


class Verdict(VerdictCase):
    def test_it_goes_on_past_a_failing_part_and_shares_a_lone_gpu(self) -> None:
        run, parts = self.verdict(["CUDA_VISIBLE_DEVICES=0"], "--operations=false")
        self.assertEqual(run.status, 1)
        # The sanitizer may be missing, or may find that `false` is no CUDA program.
        del parts["sanitizer"]
        self.assertEqual(self.having(parts, "failed"), {"operations"}, run.log)
        self.assertEqual(self.having(parts, "skipped"), set())
        self.assertIn("2 ranks on 1 GPU", parts["pipeline"]["detail"])
        self.assertEqual(list(parts)[-1], "learning")
        shown = parts["learning"]["table"]
        self.assertEqual([line["translation"] for line in shown], ["dog", "cat", "child"])
        self.assertRegex(run.output, "Hund +dog +dog")
        self.assertEqual(list(run.folder.glob("scratch*")), [])

    def test_under_a_launcher_it_uses_every_host(self) -> None:
        chosen = "--parts=launcher,operations,moving,sanitizer,deep,pipeline,replicas,learning"
        run, parts = self.verdict(["DOUBLES_HOST=a", "DOUBLES_HOST=b"], chosen)
        self.assertEqual(run.status, 0, run.log)
        self.assertEqual(self.having(parts, "skipped"), {"operations", "sanitizer"})
        self.assertIn("2 ranks on 2 GPU", parts["pipeline"]["detail"])
        self.assertIn("on 2 rank(s)", parts["learning"]["detail"])

    def corpus(self, sources: str, *flags: str) -> str:
        folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
        (folder / "text.de").write_text(sources)
        (folder / "text.en").write_text("a\nb\nc\nd\n")
        flags = (f"--train={folder}/text", *(flag.format(folder) for flag in flags))
        run_deeppipe(
            ["prepare", "--langs=de-en", "--vocab_size=24", f"--out={folder}/data", *flags]
        )
        return f"--data={folder}/data"

    def test_the_main_job_fails_for_a_model_that_ignores_its_source(self) -> None:
        for sources, result in (("w\nx\ny\nz\n", "passed"), ("w\n" * 4, "failed")):
            data = self.corpus(sources, "--valid={}/text")
            run, parts = self.verdict(["CUDA_VISIBLE_DEVICES=0"], "--parts=learning", data)
            self.assertEqual(
                (run.status, parts["learning"]["result"]), (result == "failed", result), run.log
            )
            figures = parts["learning"]["figures"]
            self.assertLess(figures["valid_nll"], figures["valid_nll_baseline"])

    def test_a_corpus_without_validation_text_is_refused_at_once(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
        run = launch([""], ["verdict", self.corpus("w\nx\ny\nz\n"), f"--out={folder}"], folder)
        self.assertEqual(run.status, 2)
        self.assertIn("--valid", run.log)
        self.assertEqual(list(folder.iterdir()), [])

    def test_it_runs_only_the_parts_asked_for(self) -> None:
        run, parts = self.verdict(["CUDA_VISIBLE_DEVICES=0"], "--parts=graphs,devices")
        self.assertEqual(run.status, 0, run.log)
        self.assertEqual(list(parts), ["devices", "graphs"])
        self.assertEqual(self.having(parts, "passed"), set(parts))

    def test_an_unknown_part_is_refused(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
        run = launch([""], ["verdict", "--parts=graph", f"--out={folder}"], folder)
        self.assertEqual(run.status, 2)
        self.assertIn('"graph"; the parts are launcher, devices', run.log)

    def test_without_a_gpu_it_says_so(self) -> None:
        run, parts = self.verdict(["CUDA_VISIBLE_DEVICES="])
        self.assertEqual(run.status, 2)
        self.assertEqual(self.having(parts, "passed"), {"launcher"})
        self.assertIn("no GPU", parts["devices"]["detail"])


class Tuning(VerdictCase):
    def test_the_tuning_run_measures_everything_beside_another_build(self) -> None:
        peer = Path(tempfile.mkdtemp(dir=FOLDER.name)) / "peer.py"
        rates = {"varlen": 40, "flex": 50, "torchscale": 10}  # The fourth peer crashes.
        peer.write_text(f"import sys\nprint('best target tokens/s:', {rates}[sys.argv[1]])")
        flags = ["--parts=tune", f"--beside={os.environ['DEEPPIPE']}", f"--peer={peer}"]
        run, parts = self.verdict(["CUDA_VISIBLE_DEVICES=0 DOUBLES_SEVERAL_ALGORITHMS=1"], *flags)
        self.assertEqual(run.status, 0, run.log)
        self.assertEqual(
            list(parts),
            ["ceilings", "kernels", "algorithms", "step", "headline", "wide", "language"],
        )
        self.assertEqual(self.having(parts, "passed"), set(parts))
        self.assertGreater(len(parts["kernels"]["table"]), 10)
        for line in parts["kernels"]["table"]:
            self.assertTrue(
                line["repeats"] and line["error"] < 0.01 and line["over_floor"] > 0, line
            )
        self.assertGreaterEqual(parts["algorithms"]["figures"]["gain"], 1)
        self.assertTrue(any(line["beside_seconds"] > 0 for line in parts["step"]["table"]))
        headline = parts["headline"]
        figures = headline["figures"]
        self.assertAlmostEqual(figures["ratio"], figures["tokens_per_second"] / 50)
        self.assertRegex(headline["detail"], "the other build.* 3 peer.s., flex, and .* torchscale")

    def test_a_measurement_that_crashes_costs_only_its_own_part(self) -> None:
        # Unless they are told otherwise, the doubles abort when asked for a second algorithm.
        run, parts = self.verdict(["CUDA_VISIBLE_DEVICES=0"], "--parts=algorithms,step")
        self.assertEqual([part["result"] for part in parts.values()], ["failed", "passed"], run.log)
