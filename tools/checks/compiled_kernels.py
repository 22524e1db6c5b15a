"""Prints what the compiler made of the hot GPU kernels, for an A100 and an H100.

For each it gives a thread's registers, the blocks that those leave room for on a multiprocessor,
and the instructions in the innermost loop that uses the tensor cores. It exits with 1 if long
attention's forward pass has lost the speed that it was tuned for.

Usage: .venv/bin/python tools/checks/compiled_kernels.py    Run tools/build.sh first.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
OBJECTS = ROOT / "build/runtime/cuda/CMakeFiles/deeppipe_kernels.dir"
TOOLS = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin"
# The threads in a block of each kernel, at the usual widths.
THREADS = {"Long": 128, "AddNorm": 256}
TUNED = ("sm_90", "LongAttentionKernel<Tiling<64, 2, 4>>")
# Only this release of nvcc is held to the registers of three blocks.
TUNED_NVCC = "13.0.88"


class Kernel(NamedTuple):
    registers: int
    blocks: int
    loop: int | None


def cuobjdump(option: str, gpu: str, unit: str) -> str:
    """With the kernels' names as C++ has them."""
    command = [str(TOOLS / "cuobjdump"), option, f"--gpu-architecture={gpu}", str(OBJECTS / unit)]
    text = subprocess.check_output(command, env={**os.environ, "NVDISASM_PATH": str(TOOLS)})
    plain = subprocess.check_output(["c++filt"], input=text).decode()
    return re.sub(r"void |\w+::|\(anonymous namespace\)::| (?=>)", "", plain)


def innermost_loop(code: str) -> int | None:
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/(.*?);", code)]
    loops = []
    for end, text in lines:
        if jump := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text):
            body = [one for at, one in lines if int(jump[1], 16) <= at <= end]
            if any("HMMA" in one for one in body):
                loops.append(len(body))
    return min(loops, default=None)


def kernels(gpu: str, unit: str) -> dict[str, Kernel]:
    usage = cuobjdump("--dump-resource-usage", gpu, unit)
    parts = cuobjdump("--dump-sass", gpu, unit).split("Function : ")[1:]
    code = {part.partition("(")[0]: part for part in parts}
    found = {}
    for name, count in re.findall(r"Function (.*?)\(.*\s+REG:(\d+)", usage):
        for prefix, threads in THREADS.items():
            if name.startswith(prefix):
                # A multiprocessor has 65,536 registers, and gives them to a thread eight at a time.
                blocks = 65536 // (-(-int(count) // 8) * 8 * threads)
                found[name] = Kernel(int(count), blocks, innermost_loop(code[name]))
    return found


def main() -> None:
    table = {
        (gpu, name): kernel
        for gpu in ("sm_80", "sm_90")
        for unit in ("long_attention.cu.o", "others.cu.o")
        for name, kernel in sorted(kernels(gpu, unit).items())
    }
    print(f"{'GPU':<7}{'Kernel':<42}Registers  Blocks  Loop")
    for (gpu, name), (registers, blocks, loop) in table.items():
        print(f"{gpu:<7}{name:<42}{registers:>9}{blocks:>8}{loop or '':>6}")
    if TUNED not in table:
        sys.exit("The build has no code for sm_90; run tools/build.sh")
    compiler = next((ROOT / "build/CMakeFiles").glob("*/CMakeCUDACompiler.cmake")).read_text()
    if f'CMAKE_CUDA_COMPILER_VERSION "{TUNED_NVCC}"' not in compiler:
        print(f"Nothing was checked, since the limits are those of nvcc {TUNED_NVCC}.")
    elif table[TUNED].blocks < 3 or not 0 < (table[TUNED].loop or 0) < 900:
        sys.exit(f"{TUNED[1]} must fit three blocks, with under 900 instructions in its loop")


if __name__ == "__main__":
    main()
