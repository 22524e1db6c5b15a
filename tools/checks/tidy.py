"""Runs clang-tidy on many files at once, as one translation unit for each folder.

Nearly all of its time goes on library headers, so a folder costs little more than one file. Files
whose private names clash are split off and checked apart.

Usage: tidy.py FILE...    Run it from the repository's root, once build/ is built.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Only the flags that change what the source means are passed on. Highway is read for one target.
MEANINGFUL_FLAG = re.compile(r"-[DIU].+|-std=.+|-W(all|extra|no-.+)")
FLAGS_WITH_A_PATH = ("-isystem", "-include")
EXTRA_FLAGS = ("-DHWY_COMPILE_ONLY_STATIC", "-Wno-unknown-warning-option")
COMPILE_ERROR = re.compile(r"^(.+?):\d+:\d+: error: .*\[clang-diagnostic-error\]$", re.MULTILINE)

Flags = tuple[str, ...]


def meaningful_flags(command: str) -> Flags:
    words = shlex.split(command)
    kept: list[str] = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if MEANINGFUL_FLAG.fullmatch(word):
            kept.append(word)
        elif word in FLAGS_WITH_A_PATH and "cmake_pch" not in following:
            kept += [word, following]
    return (*kept, *EXTRA_FLAGS)


def group(files: list[str]) -> dict[tuple[Path, Flags], list[Path]]:
    """The files that the host compiler builds, by folder and flags."""
    wanted = {Path(file).resolve() for file in files}
    groups = defaultdict(list)
    for entry in json.loads(Path("build/compile_commands.json").read_text(encoding="utf-8")):
        file = Path(entry["file"]).resolve()
        if file in wanted and " -x cu " not in entry["command"]:
            wanted.remove(file)
            groups[file.parent, meaningful_flags(entry["command"])].append(file)
    return groups


def tidy(files: list[Path], flags: Flags) -> str:
    """What clang-tidy finds; empty if the files are clean."""
    with tempfile.NamedTemporaryFile("w", suffix=".cc", encoding="utf-8") as unit:
        unit.writelines(f'#include "{file}"\n' for file in files)
        unit.flush()
        command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", unit.name, "--", *flags]
        result = subprocess.run([*command, "-ferror-limit=0"], capture_output=True, text=True)
    if result.returncode == 0:
        return ""
    broken = {Path(name) for name in COMPILE_ERROR.findall(result.stdout)}
    if not broken or len(files) == 1:
        return result.stdout or result.stderr or f"clang-tidy failed on {files[0].parent}\n"
    apart = [file for file in files[1:] if file in broken] or files[len(files) // 2 :]
    return tidy([file for file in files if file not in apart], flags) + tidy(apart, flags)


def main(files: list[str]) -> int:
    groups = sorted(group(files).items(), key=lambda item: -len(item[1]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        findings = "".join(pool.map(lambda item: tidy(item[1], item[0][1]), groups))
    print(findings, end="")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
