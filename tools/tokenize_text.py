#!/usr/bin/env python3
"""Turns documents into a file of tokens for `deeppipe prepare --tokens`.

It takes any Hugging Face tokeniser. It reads the .txt and .jsonl files that `prepare --documents`
does, and .parquet files with a column named `text`. Each document is followed by the tokeniser's
end of sentence, and the file has llm.c's header.

Example: python3 tokenize_text.py --tokenizer=openai-community/gpt2 --input=text --out=train.bin
"""

import argparse
import importlib
import json
import os
import re
import struct
import sys
import tempfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from text_files import COMPRESSED, open_unpacked

HEADER_BYTES = 1024
# By the bytes of a token: llm.c's magic number and version.
HEADERS = {2: (20240520, 1), 4: (20240801, 7)}
MOST_TOKENS = 2**31 - 1  # That a header can count.
BATCH_CHARACTERS = 1 << 22
SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")


def refuse(message: str) -> NoReturn:
    print(f"{Path(sys.argv[0]).name}: error: {message}", file=sys.stderr)
    sys.exit(2)


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        refuse(f"{error}; run `pip install {name.partition('.')[0]}`")


def kind_of(path: Path) -> str | None:
    compressed = path.suffix.lower() in COMPRESSED
    suffix = (Path(path.stem) if compressed else path).suffix.lower()
    if suffix in (".jsonl", ".ndjson") or (compressed and suffix == ".json"):
        return ".jsonl"
    return suffix if suffix == ".txt" or (suffix == ".parquet" and not compressed) else None


def files_under(root: Path) -> list[Path]:
    """Links wait until all the real folders have been seen, so that a folder keeps its own name."""
    files, seen, waiting = [], set(), deque([root])
    while waiting:
        if (folder := waiting.popleft()).resolve() in seen:
            continue
        seen.add(folder.resolve())
        for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
            if not path.is_dir():
                files.append(path)
            else:
                waiting.insert(len(waiting) if path.is_symlink() else 0, path)
    return sorted(files)


def without_repeats(files: list[Path]) -> list[Path]:
    """Of a file's names, the first that is not a link stays."""
    by_identity: dict[tuple[int, int], Path] = {}
    for path in sorted(files, key=Path.is_symlink):
        by_identity.setdefault((path.stat().st_dev, path.stat().st_ino), path)
    if repeats := len(files) - len(kept := set(by_identity.values())):
        print(f"note: leaving out {repeats} further name(s) of the same files", file=sys.stderr)
    return [path for path in dict.fromkeys(files) if path in kept]


def find_files(names: str) -> list[Path]:
    files = []
    for path in map(Path, filter(None, names.split(","))):
        if path.is_file() and kind_of(path) is None:
            refuse(f"{path} is not .txt, .jsonl or .parquet; rename it if it is one of those")
        files += files_under(path) if path.is_dir() else [path]
    if missing := [path for path in files if not path.exists()]:
        refuse(f"{missing[0]} does not exist; check the path")
    if others := [path for path in files if kind_of(path) is None]:
        print(f"note: leaving out {len(others)} file(s) such as {others[0]}", file=sys.stderr)
    return without_repeats([path for path in files if kind_of(path) is not None])


def lines_of(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's place, and its text with its ending."""
    with open_unpacked(path) as source:
        for number, line in enumerate(source, 1):
            try:
                text = line.decode("utf-8-sig" if number == 1 else "utf-8")
            except UnicodeDecodeError:
                text = "\0"
            if "\0" in text:
                refuse(f"{path}:{number}: the bytes are not UTF-8 text; convert them with iconv")
            yield f"{path}:{number}", text


def checked(text: object, place: str) -> str:
    if not isinstance(text, str):
        refuse(f'{place}: the record has no string named "text"; give it one')
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def stories_of(path: Path) -> Iterator[str]:
    lines: list[str] = []
    separated = False
    for _, line in lines_of(path):
        if line.rstrip(" \t\r\n") in SEPARATORS:
            yield "".join(lines)
            lines, separated = [], True
        else:
            lines.append(line)
    if not separated or any(map(str.strip, lines)):
        yield "".join(lines)


def records_of(path: Path) -> Iterator[str]:
    for place, line in lines_of(path):
        if line := line.removeprefix("\ufeff").strip():
            if line.startswith("["):
                refuse(f"{place}: this is a JSON array; convert the file with: jq -c '.[]'")
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                refuse(f"{place}: the record is not valid JSON ({error}); put one on each line")
            yield checked(record.get("text") if isinstance(record, dict) else None, place)


def rows_of(path: Path) -> Iterator[str]:
    table = library("pyarrow.parquet").ParquetFile(path)
    if "text" not in (names := table.schema_arrow.names):
        refuse(f'{path} has no column named "text", only {", ".join(names)}; rename one')
    batches = table.iter_batches(batch_size=256, columns=["text"])
    texts = (text for batch in batches for text in batch.column(0).to_pylist())
    for number, text in enumerate(texts, 1):
        yield checked(text, f"{path}, row {number}")


def documents_of(files: list[Path]) -> Iterator[str]:
    for path in files:
        try:
            readers = {".txt": stories_of, ".jsonl": records_of, ".parquet": rows_of}
            yield from readers[kind_of(path) or ""](path)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            refuse(f"cannot read {path}: {error}; copy it again")


def batches_of(documents: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in filter(None, documents):
        batch.append(text)
        if (characters := characters + len(text)) >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def write_tokens(documents: Iterable[str], tokenizer: Any, eos: int, draft: Path) -> list[int]:
    """Writes files named 0, 1 and so on, and returns their numbers of tokens."""
    numpy = library("numpy")
    width = 2 if len(tokenizer) <= 1 << 16 else 4
    counts = [0]
    for batch in batches_of(documents):
        # Text that spells a special token stays text.
        encoded = tokenizer(
            batch, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        tokens = numpy.concatenate([[*ids, eos] for ids in encoded["input_ids"]])
        if counts[-1] + len(tokens) > MOST_TOKENS:
            counts.append(0)
        with (draft / str(len(counts) - 1)).open("r+b" if counts[-1] else "wb") as file:
            counts[-1] += len(tokens)
            file.write(struct.pack("<3i", *HEADERS[width], counts[-1]).ljust(HEADER_BYTES, b"\0"))
            file.seek(0, os.SEEK_END)
            file.write(tokens.astype(f"<u{width}").tobytes())
    return counts


def require_free(path: Path) -> None:
    """Only an earlier file of tokens may be replaced."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(8) in (b"", *(struct.pack("<2i", *start) for start in HEADERS.values())):
                return
    refuse(f"{path} is not a file of tokens; remove it, or choose another --out")


def open_tokenizer(name: str) -> Any:
    transformers = library("transformers")
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        refuse(f"cannot load the tokeniser {name}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokenizer", required=True, help="a name on the Hub, or a folder")
    parser.add_argument("--input", required=True, help="files and folders, with commas")
    parser.add_argument("--out", required=True, type=Path, help="the .bin file to write")
    parser.add_argument("--eos", type=int, help="the id that ends a document, if not the usual one")
    options = parser.parse_args()
    out = options.out
    files = find_files(options.input)
    require_free(out)
    tokenizer = open_tokenizer(options.tokenizer)
    eos = tokenizer.eos_token_id if options.eos is None else options.eos
    if eos is None or not 0 <= eos < len(tokenizer):
        refuse(f"give the id that ends a document as --eos, from 0 to {len(tokenizer) - 1}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # No file appears before all are whole.
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as draft:
            counts = write_tokens(documents_of(files), tokenizer, eos, Path(draft))
            if counts == [0]:
                refuse(f"there is no text in {options.input}; check the path")
            names = [out, *(out.with_stem(f"{out.stem}-{i + 1}") for i in range(1, len(counts)))]
            for name in names:
                require_free(name)
            for number, name in enumerate(names):
                os.replace(Path(draft, str(number)), name)
    except OSError as error:
        refuse(f"cannot write {out}: {error}")
    print(f"wrote {sum(counts)} tokens; give `deeppipe prepare` these flags:", file=sys.stderr)
    print(f"--tokens --train={','.join(map(str, names))} --vocab_size={len(tokenizer)} --eos={eos}")


if __name__ == "__main__":
    main()
