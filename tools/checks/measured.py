#!/usr/bin/env python3
"""Says whether today's GPU kernels are the ones that docs/measured/h100.json was measured on.

It exits with 1 if they are not. With --readme, it exits with 1 if the README is wrong about that,
or quotes another MFU.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RECORD = "docs/measured/h100.json"
ADMISSION = "The kernels have changed since that measurement."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readme", action="store_true", help="check what the README says")
    options = parser.parse_args()
    record = json.loads((ROOT / RECORD).read_text(encoding="utf-8"))
    command = ["cmake", f"-DSOURCE={ROOT}", "-P", str(ROOT / "cmake/kernels_hash.cmake")]
    same = subprocess.check_output(command, text=True).strip() == record["kernels_sha256"]
    print(f"Today's kernels are {'' if same else 'not '}the ones measured in {RECORD}.")
    if not options.readme:
        return 0 if same else 1
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    if (ADMISSION in readme) == same:
        sys.exit(f'README.md must {"not " if same else ""}say "{ADMISSION}"')
    if (mfu := f"{record['mfu']:.1%} MFU") not in readme:
        sys.exit(f'README.md must say "{mfu}"')
    return 0


if __name__ == "__main__":
    sys.exit(main())
