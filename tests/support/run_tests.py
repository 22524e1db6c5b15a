"""Runs unittest on its arguments. The status is 77 if every test was skipped, and 1 if none ran."""

import os
import sys
import unittest


class Result(unittest.TextTestResult):
    passed = 0

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed += 1


class Runner(unittest.TextTestRunner):
    resultclass = Result


# As under `python -m unittest`, names are found from the working folder.
sys.path.insert(0, os.getcwd())
result = unittest.main(module=None, testRunner=Runner, exit=False).result
if not result.wasSuccessful():
    sys.exit(1)
sys.exit(0 if result.passed else 77 if result.skipped else 1)
