"""Runs the commands of docs/tutorial.md, on a toy corpus that its model can learn in seconds."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

from harness import DEEPPIPE, FolderCase
from toy_corpus import toy_pairs, write_pairs


class TutorialTest(FolderCase):
    def test_its_commands_lead_to_a_good_score_with_its_signature(self):
        page = Path("docs/tutorial.md").read_text()
        script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
        path = [str(Path(DEEPPIPE).parent), str(Path(sys.executable).parent), os.environ["PATH"]]
        (text := self.folder / "text").mkdir()
        for name, count in (("train", 3000), ("valid", 20), ("test", 50)):
            write_pairs(toy_pairs(count, random.Random(name)), text / name)
        result = subprocess.run(
            ["bash", "-euc", script],
            cwd=self.folder,
            env={**os.environ, "PATH": ":".join(path), "PIECES": "100", "STEPS": "500"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("nrefs:1|case:mixed", result.stdout)
        self.assertGreater(float(re.search(r'"score": ([\d.]+)', result.stdout)[1]), 80)
        first = (self.folder / "test.out").read_text().splitlines()[0]
        self.assertIn(f"transformers: {first}\n", result.stdout)
        self.assertNotIn("stalled", result.stderr)
