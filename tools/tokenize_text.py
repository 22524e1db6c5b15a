#!/usr/bin/env python3
"""Turns documents into a file of tokens for `deeppipe prepare --tokens`.

It takes any Hugging Face tokeniser. It reads the .txt and .jsonl files that `prepare --documents`
does, and .parquet files. A record has `text`, or `prompt` and `completion`, or `messages`, which go
through the tokeniser's chat template. Only completions and the assistant's turns have a loss.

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
from typing import Any, NamedTuple, NoReturn

from chat_tokens import ChatEncoder, Tokens, check_messages
from text_files import COMPRESSED, open_unpacked

HEADER_BYTES = 1024
# By the bytes of a token: llm.c's magic number and version.
HEADERS = {2: (20240520, 1), 4: (20240801, 7)}
# Our own header, whose tokens take four bytes and carry these three flags.
MARKED_HEADER = (int.from_bytes(b"DPMT", "little"), 1)
UNSCORED, ENDS_DOCUMENT, ENDS_CONVERSATION = 1 << 31, 1 << 30, 1 << 29
FORMS = (("text",), ("prompt", "completion"), ("messages",))
MOST_TOKENS = 2**31 - 1  # That a header can count.
BATCH_CHARACTERS = 1 << 22
SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")


class Answered(NamedTuple):
    """A record that has a loss on its answers alone."""

    fields: dict[str, Any]
    place: str


Document = str | Answered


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


def mended(value: Any) -> Any:
    """Half of a surrogate pair becomes U+FFFD."""
    if isinstance(value, dict):
        return {key: mended(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(mended, value))
    return re.sub("[\ud800-\udfff]", "\ufffd", value) if isinstance(value, str) else value


def checked(record: dict[str, Any], place: str) -> Document:
    """A null counts as missing, since a table with two kinds of record is saved so."""
    given = {name for name, value in record.items() if value is not None}
    forms = [form for form in FORMS if given >= set(form)]
    if len(forms) > 1:
        both = f'"{forms[0][-1]}" and "{forms[1][-1]}"'
        refuse(f"{place}: the record has both {both}; keep the one that is to be learnt")
    form = forms[0] if forms else FORMS[bool(given & set(FORMS[1]))]
    for name in form:
        if name != "messages" and not isinstance(record.get(name), str):
            others = 'a record needs "text", or "prompt" and "completion", or "messages"'
            refuse(f'{place}: the record has no string named "{name}"; {others}')
    fields = mended({name: record.get(name) for name in (*form, "tools")})
    return str(fields["text"]) if "text" in fields else Answered(fields, place)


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


def records_of(path: Path) -> Iterator[Document]:
    for place, line in lines_of(path):
        if line := line.removeprefix("\ufeff").strip():
            if line.startswith("["):
                refuse(f"{place}: this is a JSON array; convert the file with: jq -c '.[]'")
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                refuse(f"{place}: the record is not valid JSON ({error}); put one on each line")
            yield checked(record if isinstance(record, dict) else {}, place)


def rows_of(path: Path) -> Iterator[Document]:
    table = library("pyarrow.parquet").ParquetFile(path)
    names = table.schema_arrow.names
    columns = [name for form in FORMS if set(form) <= set(names) for name in form]
    if not columns:
        refuse(f'{path} has no column named "text", only {", ".join(names)}; rename one')
    batches = table.iter_batches(batch_size=256, columns=[*columns, *{"tools"} & set(names)])
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield checked(row, f"{path}, row {number}")


def documents_of(files: list[Path]) -> Iterator[Document]:
    for path in files:
        try:
            readers = {".txt": stories_of, ".jsonl": records_of, ".parquet": rows_of}
            yield from readers[kind_of(path) or ""](path)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            refuse(f"cannot read {path}: {error}; copy it again")


def batches_of(documents: Iterable[Document]) -> Iterator[list[str] | Answered]:
    """Plain texts come many at a time."""
    batch: list[str] = []
    characters = 0
    for document in filter(None, documents):
        if isinstance(document, str):
            batch.append(document)
            characters += len(document)
        if batch and (characters >= BATCH_CHARACTERS or not isinstance(document, str)):
            yield batch
            batch, characters = [], 0
        if not isinstance(document, str):
            yield document
    if batch:
        yield batch


class TokenFiles:
    """Files named 0, 1 and so on. They have llm.c's form until a token needs a flag."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.folder = folder
        self.width = 2 if vocab_size <= 1 << 16 else 4
        self.marked = False
        self.counts: list[int] = []
        self.text_bytes = 0  # Of the last file.

    def append(self, tokens: Any, text_bytes: int, marked: bool) -> None:
        if not self.counts or marked > self.marked or self.counts[-1] + len(tokens) > MOST_TOKENS:
            self.counts.append(0)
            self.marked, self.text_bytes = self.marked or marked, 0
        path = self.folder / str(len(self.counts) - 1)
        start, width = (MARKED_HEADER, 4) if self.marked else (HEADERS[self.width], self.width)
        with path.open("r+b" if self.counts[-1] else "wb") as file:
            self.counts[-1] += len(tokens)
            self.text_bytes += text_bytes
            header = struct.pack("<3i4sq", *start, self.counts[-1], b"utf8", self.text_bytes)
            file.write(header.ljust(HEADER_BYTES, b"\0"))
            file.seek(0, os.SEEK_END)
            file.write(library("numpy").array(tokens).astype(f"<u{width}").tobytes())


def encode(tokenizer: Any, texts: list[str]) -> Any:
    """Text that spells a special token stays text."""
    encoded = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return encoded["input_ids"]


def answer_tokens(tokenizer: Any, eos: int, prompt: str, completion: str) -> Tokens:
    """The prompt has the tokens that it has alone, as when the model is asked."""
    asked, alone, both = encode(tokenizer, [prompt, completion, prompt + completion])
    answer = [*(both[len(asked) :] if both[: len(asked)] == asked else alone), eos]
    scored = [False] * len(asked) + [True] * len(answer)
    return Tokens(asked + answer, scored, len(completion.encode()))


def write_tokens(documents: Iterable[Document], tokenizer: Any, eos: int, draft: Path) -> list[int]:
    """Returns each file's number of tokens."""
    files, chats = TokenFiles(draft, len(tokenizer)), ChatEncoder(tokenizer)
    spelt = 0
    for batch in batches_of(documents):
        if isinstance(batch, list):
            spelt += sum(1 for text in batch if chats.spelling.search(text))
            end = eos | (ENDS_DOCUMENT if files.marked else 0)
            tokens = library("numpy").concatenate([[*ids, end] for ids in encode(tokenizer, batch)])
            files.append(tokens, sum(len(text.encode()) for text in batch), marked=False)
            continue
        fields, talks = batch.fields, "messages" in batch.fields
        try:
            if talks:
                own = chats.encode(check_messages(fields["messages"]), fields["tools"])
            else:
                own = answer_tokens(tokenizer, eos, fields["prompt"], fields["completion"])
        except ValueError as error:
            refuse(f"{batch.place}: {error}")
        words = [id | (0 if scored else UNSCORED) for id, scored in zip(*own[:2], strict=True)]
        words[-1] |= ENDS_CONVERSATION if talks else ENDS_DOCUMENT
        files.append(words, own.text_bytes, marked=True)
    if spelt:
        cure = 'if they are chats, give them as "messages"'
        print(
            f"note: {spelt} text(s) spell a special token, which stays text; {cure}",
            file=sys.stderr,
        )
    return files.counts


def require_free(path: Path) -> None:
    """Only an earlier file of tokens may be replaced."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(8) in (
                b"",
                *(struct.pack("<2i", *start) for start in (*HEADERS.values(), MARKED_HEADER)),
            ):
                return
    refuse(f"{path} is not a file of tokens; remove it, or choose another --out")


def open_tokenizer(name: str) -> Any:
    transformers = library("transformers")
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        refuse(f"cannot load the tokeniser {name}: {error}")


def models_vocabulary(name: str) -> int:
    """A model may have more rows than its tokeniser has tokens, as Qwen has. It is 0 if unknown."""
    try:
        settings, _ = library("transformers").PreTrainedConfig.get_config_dict(name)
    except OSError:
        return 0
    return size if isinstance(size := settings.get("vocab_size"), int) else 0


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
            if not counts:
                refuse(f"there is no text in {options.input}; check the path")
            names = [out, *(out.with_stem(f"{out.stem}-{i + 1}") for i in range(1, len(counts)))]
            for name in names:
                require_free(name)
            for number, name in enumerate(names):
                os.replace(Path(draft, str(number)), name)
    except OSError as error:
        refuse(f"cannot write {out}: {error}")
    print(f"wrote {sum(counts)} tokens; give `deeppipe prepare` these flags:", file=sys.stderr)
    size = max(len(tokenizer), models_vocabulary(options.tokenizer))
    print(f"--tokens --train={','.join(map(str, names))} --vocab_size={size} --eos={eos}")


if __name__ == "__main__":
    main()
