"""tools/bleu.py scores each language by a tokeniser that suits it."""

import subprocess
import sys
from pathlib import Path

from harness import FolderCase

SCRIPT = Path("tools/bleu.py").resolve()


class BleuTest(FolderCase):
    def test_chinese_is_scored_by_its_characters(self):
        (self.folder / "output").write_text("我今天想去公园看花草\n")
        (self.folder / "reference").write_text("我今天想去公园看花朵\n")
        command = [sys.executable, SCRIPT, "output", "reference", "--lang=zh"]
        printed = subprocess.check_output(command, cwd=self.folder, text=True)
        expected = 100 * (9 / 10 * 8 / 9 * 7 / 8 * 6 / 7) ** (1 / 4)
        self.assertRegex(printed, rf"^Cased: {expected:.2f} .*tok:zh.*\n$")
