"""Runs the commands of the two tutorials, on corpora that their models can learn in seconds."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

from harness import DEEPPIPE, FolderCase
from toy_corpus import toy_pairs, write_pairs


class TutorialTest(FolderCase):
    folder_for_each_test = True

    def follow(self, page, **variables):
        script = "".join(re.findall(r"```sh\n(.*?)```", Path(page).read_text(), re.DOTALL))
        path = [str(Path(DEEPPIPE).parent), str(Path(sys.executable).parent), os.environ["PATH"]]
        result = subprocess.run(
            ["bash", "-euc", script],
            cwd=self.folder,
            env={**os.environ, "PATH": ":".join(path), **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertNotIn("has stalled", result.stderr)
        return result.stdout

    def test_the_translators_leads_to_a_good_score_with_its_signature(self):
        (text := self.folder / "text").mkdir()
        for name, count in (("train", 3000), ("valid", 20), ("test", 50)):
            write_pairs(toy_pairs(count, random.Random(name)), text / name)
        printed = self.follow("docs/tutorial.md", PIECES="100", STEPS="500")
        self.assertIn("nrefs:1|case:mixed", printed)
        self.assertGreater(float(re.search(r'"score": ([\d.]+)', printed)[1]), 80)
        first = (self.folder / "test.out").read_text().splitlines()[0]
        self.assertIn(f"transformers: {first}\n", printed)

    def test_the_language_models_leads_to_samples_and_to_the_same_text_in_transformers(self):
        subprocess.run(["examples/recipes/python_docs.sh", self.folder / "text"], check=True)
        for path in self.folder.glob("text/*/*"):
            if not path.name.startswith("c-api"):
                path.unlink()
        printed = self.follow(
            "docs/language_models.md", PIECES="500", STEPS="120", DEEPPIPE_HOME=os.getcwd()
        )
        last = self.lines("run")[-1]
        self.assertLess(last["valid_nll"], last["valid_nll_baseline"] - 1)
        self.assertRegex(printed, r"(?s)\nThe function returns.+\nFor example::.+\ntransformers")
        self.assertRegex(printed, r"tuned: .*Brimwick")
        generate = ["generate", "--model=run", "--prompt=The function returns", "--max_tokens=21"]
        self.assertIn(
            f"transformers: {self.deeppipe(*generate, 'train.precision=fp32').stdout}", printed
        )
