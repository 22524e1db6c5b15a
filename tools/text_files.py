"""Reads corpus files for the scripts, as deeppipe reads them."""

import ctypes
import gzip
import io
from pathlib import Path
from typing import IO, Any

COMPRESSED = (".gz", ".zst", ".zstd")
ZSTD_STARTS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")


class ZstdBuffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("pos", ctypes.c_size_t))


class ZstdReader(io.RawIOBase):
    """Unpacks with the libzstd that deeppipe itself uses. pyarrow's refuses `zstd --long=31`."""

    WINDOW_LOG_MAX = 100

    def __init__(self, path: Path) -> None:
        self.zstd = ctypes.CDLL("libzstd.so.1")
        self.zstd.ZSTD_createDCtx.restype = ctypes.c_void_p
        self.zstd.ZSTD_decompressStream.restype = ctypes.c_ssize_t
        self.context = ctypes.c_void_p(self.zstd.ZSTD_createDCtx())
        self.zstd.ZSTD_DCtx_setParameter(self.context, self.WINDOW_LOG_MAX, 31)
        self.file = path.open("rb")
        self.block = ctypes.create_string_buffer(1 << 17)
        self.packed = ZstdBuffer(ctypes.addressof(self.block))
        self.in_frame = True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        plain = ZstdBuffer(ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer))
        while plain.pos == 0:
            if self.packed.pos == self.packed.size:
                self.packed.size, self.packed.pos = self.file.readinto(self.block), 0
            if self.packed.size == 0 and not self.in_frame:
                break
            both = ctypes.byref(plain), ctypes.byref(self.packed)
            wanted = self.zstd.ZSTD_decompressStream(self.context, *both)
            if wanted < 0 or (wanted > 0 and self.packed.size == plain.pos == 0):
                raise EOFError("the zstd file is damaged or cut off")
            self.in_frame = wanted > 0
        return int(plain.pos)

    def close(self) -> None:
        if not self.closed:
            self.zstd.ZSTD_freeDCtx(self.context)
            self.file.close()
        super().close()


def open_unpacked(path: Path) -> IO[bytes] | gzip.GzipFile:
    """A file's first bytes say whether it is compressed."""
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if start in ZSTD_STARTS:
        return io.BufferedReader(ZstdReader(path))
    if path.suffix.lower() in COMPRESSED and len(start) < 4:
        raise EOFError("the compressed file is cut off")
    return path.open("rb")


def side(prefix: str, language: str) -> Path:
    """One language's file of a corpus, plain or compressed."""
    names = [Path(f"{prefix}.{language}{ending}") for ending in ("", *COMPRESSED)]
    return next((name for name in names if name.exists()), names[0])


def read_lines(path: Path) -> list[str]:
    with open_unpacked(path) as file:
        text = file.read().decode("utf-8-sig")
    return [line.strip() for line in text.removesuffix("\n").split("\n")]


def tidy_spaces(line: str) -> str:
    """Spaces a translation as deeppipe prints it, which keeps no-break spaces."""
    return " ".join(word for word in line.split(" ") if word)
