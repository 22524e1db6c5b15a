"""The manual's comparison of schedules can be repeated."""

import re
import subprocess
import sys
import unittest

from harness import DEEPPIPE


class SchedulesTest(unittest.TestCase):
    def test_auto_is_never_slower_than_pytorchs_orders(self):
        script = ["tools/benchmarks/schedules.py", f"--deeppipe={DEEPPIPE}", "--ranks=3"]
        printed = subprocess.check_output([sys.executable, *script], text=True)
        cases, worst = re.fullmatch(r"(\d+) cases: worst (\S+), .*\n", printed).groups()
        self.assertGreater(int(cases), 50)
        self.assertLessEqual(float(worst), 1)
