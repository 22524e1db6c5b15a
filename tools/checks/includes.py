"""Checks that includes point only down the list of folders, that CUDA stays in its own, and
that no folder has grown into a heap.

Usage: includes.py FILE...    Paths are from the repository's root.
"""

import re
import sys
from pathlib import Path

# A folder may include itself and those of a lower level.
LEVELS = {
    "proto": 0,
    "runtime": 1,
    "data": 2,
    "model": 2,
    "parallel": 2,
    "store": 3,
    "engine": 4,
    "infer": 5,
    "train": 6,
    "study": 7,
    "launch": 8,
    "tools": 9,
    "tests": 10,
}
# Likewise inside model/, whose own files stand above all of these.
MODEL_LEVELS = {"spec": 0, "parameters": 1, "pass": 2, "modules": 3, "branch": 4, "residual": 4}
# Reading and writing files needs no ranks.
FORBIDDEN = {("store", "parallel")}
MOST_MODULES = 18
CUDA_FOLDERS = ("runtime/cuda/", "parallel/comm/nccl/", "tests/cuda/")
CUDA_HEADER = re.compile(r"(cuda|cublas|cudnn|curand|nccl|nvtx|nvml|cub/|thrust/|mma\.h).*|.*\.cuh")
SOURCE_SUFFIXES = (".h", ".cc", ".cu", ".cuh", ".py", ".sh")
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')


def includes(path: Path) -> list[tuple[int, str]]:
    lines = enumerate(path.read_text(encoding="utf-8").splitlines(), start=1)
    return [(number, match[1]) for number, line in lines if (match := INCLUDE.match(line))]


def needs_cuda(header: str, seen: frozenset[str] = frozenset()) -> bool:
    """Whether `header` is CUDA's, or one of ours that brings CUDA's in."""
    if CUDA_HEADER.fullmatch(header):
        return True
    if header in seen or not header.startswith(CUDA_FOLDERS) or not Path(header).is_file():
        return False
    return any(needs_cuda(inner, seen | {header}) for _, inner in includes(Path(header)))


def model_level(path: str) -> tuple[int, str]:
    folder = Path(path).parent
    return (len(MODEL_LEVELS) if folder.name == "model" else MODEL_LEVELS[folder.name]), str(folder)


def leads_back(file: str, header: str, seen: set[str]) -> bool:
    """Whether the header's module includes the file's, directly or through others of model/."""
    module = Path(header).with_suffix("")
    if module == Path(file).with_suffix(""):
        return True
    if header in seen or not header.startswith("model/"):
        return False
    seen.add(header)
    parts = [path for suffix in (".h", ".cc") if (path := module.with_suffix(suffix)).exists()]
    return any(leads_back(file, inner, seen) for path in parts for _, inner in includes(path))


def fault_in_model(file: str, header: str) -> str | None:
    (own, own_folder), (other, other_folder) = model_level(file), model_level(header)
    if own_folder != other_folder and other >= own:
        return f"{own_folder}/ may not include {other_folder}/"
    if Path(header).with_suffix("") != Path(file).with_suffix("") and leads_back(
        file, header, set()
    ):
        return "the two modules include each other"
    return None


def fault(file: str, header: str) -> str | None:
    own, other = file.split("/")[0], header.split("/")[0]
    if own not in LEVELS:
        return f"{own}/ has no level in {Path(__file__).name}"
    if header.startswith("."):
        return "write the path from the repository's root"
    if (
        other in LEVELS
        and other != own
        and (LEVELS[other] >= LEVELS[own] or (own, other) in FORBIDDEN)
    ):
        return f"{own}/ may not include {other}/"
    if own == other == "model":
        return fault_in_model(file, header)
    if not file.startswith(CUDA_FOLDERS) and needs_cuda(header):
        return f"only {', '.join(CUDA_FOLDERS)} may include CUDA's headers"
    return None


def crowded_folders(files: list[str]) -> list[str]:
    """A header and its source file count as one module."""
    faults = []
    for folder in sorted({Path(file).parent for file in files}):
        sources = (path for path in folder.iterdir() if path.suffix in SOURCE_SUFFIXES)
        if (count := len({path.stem for path in sources})) > MOST_MODULES:
            faults.append(f"{folder}/ has {count} modules; give it subfolders")
    return faults


def main(files: list[str]) -> int:
    faults = [
        f"{file}:{number}: {header}: {why}"
        for file in files
        for number, header in includes(Path(file))
        if (why := fault(file, header))
    ]
    faults += crowded_folders(files)
    for line in faults:
        print(line)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
