"""A test program whose cases were all skipped does not report that it passed."""

import subprocess
import sys
from pathlib import Path

from harness import FolderCase

RUNNER = Path(__file__).resolve().parents[1] / "support/run_tests.py"


class SkipsTest(FolderCase):
    def test_only_a_file_in_which_a_case_has_run_passes(self):
        skip, run, fail = "self.skipTest('')", "pass", "self.fail()"
        files = {(skip, run): 0, (skip, skip): 77, (skip, fail): 1, (): 1}
        for number, (bodies, status) in enumerate(files.items()):
            cases = "".join(f"  def test_{i}(self): {body}\n" for i, body in enumerate(bodies))
            text = f"import unittest\nclass Case(unittest.TestCase):\n  pass\n{cases}"
            (self.folder / f"cases{number}.py").write_text(text)
            command = [sys.executable, RUNNER, f"cases{number}.py"]
            done = subprocess.run(command, cwd=self.folder, capture_output=True)
            self.assertEqual(done.returncode, status, bodies)
