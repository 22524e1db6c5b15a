"""Toy documents, and the token files of other trainers."""

import array
import json
import random
import struct

from harness import Case

LLAMA = """
model {
  block: "llama" encoder_layers: 0 decoder_layers: 5 hidden: 24 ffn: 40 heads: 4 kv_heads: 2
}
train { steps: 4 microbatches: 5 sequence_tokens: 110 precision: "fp32" }
optimizer { lr: 0.003 warmup_steps: 0 clip_norm: 0.5 weight_decay: 0.01 }
runtime { device: "cpu" peak_tflops: 0.1 }
"""
NAMES = ("apple", "größe", "total", "count", "index")


def toy_documents(count, seed):
    """Small programs, whose newlines and indentation matter."""
    draw = random.Random(seed)

    def function():
        name, argument = draw.sample(NAMES, 2)
        return f"def {name}({argument}):\n    if {argument}:\n\treturn  {name}\n\n"

    return ["".join(function() for _ in range(draw.choice([1, 2, 5, 14]))) for _ in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"id": 1, "text": text}) + "\n" for text in texts))


def toy_answers(count, seed, repeats=1):
    """Records whose answer is the first name of their prompt."""
    draw = random.Random(seed)
    names = [draw.sample(NAMES, draw.randint(1, 4)) for _ in range(count)]
    return [{"prompt": " ".join(own * repeats) + ":", "completion": f" {own[0]}"} for own in names]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def random_documents(lengths, vocab_size, seed=1):
    """Without their end of sentence, which is 2."""
    draw = random.Random(seed)
    return [[draw.randrange(3, vocab_size) for _ in range(length)] for length in lengths]


def bare(documents, code="H"):
    return array.array(code, [token for ids in documents for token in (*ids, 2)]).tobytes()


def llmc(documents, code="H"):
    """Its end of sentence comes before each document."""
    tokens = array.array(code, [token for ids in documents for token in (2, *ids)])
    start = (20240520, 1) if code == "H" else (20240801, 7)
    return struct.pack("<3i", *start, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


def marked(conversations):
    """As tools/tokenize_text.py writes chats. A token that has no loss is given as its negative."""
    words = array.array("I")
    for ids in conversations:
        words.extend(token if token > 0 else -token | 1 << 31 for token in ids)
        words[-1] |= 1 << 29
    return struct.pack("<4s2i", b"DPMT", 1, len(words)).ljust(1024, b"\0") + words.tobytes()


def megatron(documents, code="H"):
    """The .idx and the .bin, with each document as two sequences and no end of sentence."""
    sequences = [part for ids in documents for part in (ids[:1], ids[1:])]
    tokens, offsets = array.array(code), []
    for sequence in sequences:
        offsets.append(len(tokens) * tokens.itemsize)
        tokens.extend(sequence)
    firsts = range(0, len(sequences) + 1, 2)
    index = b"MMIDIDX\0\0" + struct.pack(
        "<QBQQ", 1, {"H": 8, "i": 4}[code], len(sequences), len(firsts)
    )
    index += array.array("i", map(len, sequences)).tobytes()
    return index + array.array("q", [*offsets, *firsts]).tobytes(), tokens.tobytes()


def zstd(data):
    """One frame, with one block that is stored as it is."""
    return (
        b"\x28\xb5\x2f\xfd\xa0"
        + struct.pack("<I", len(data))
        + struct.pack("<I", len(data) << 3 | 1)[:3]
        + data
    )


def stored_tokens(corpus, subset="train"):
    data = next(corpus.glob(f"{subset}.tokens.*")).read_bytes()[16:-4]
    blocks = [data[start : start + 4100][:-4] for start in range(0, len(data), 4100)]
    return list(array.array("H", b"".join(blocks)))


class DocumentCase(Case):
    """The folder has toy documents, which are prepared as `data`, and a Llama's config."""

    config = LLAMA
    documents = 30

    @classmethod
    def fill_folder(cls):
        (cls.folder / "config.txtpb").write_text(cls.config)
        write_jsonl(cls.folder / "train.jsonl", toy_documents(cls.documents, 1))
        write_jsonl(cls.folder / "valid.jsonl", toy_documents(4, 2))
        files = ("--train=train.jsonl", "--valid=valid.jsonl")
        cls.report = cls.deeppipe(
            "prepare", "--documents", *files, "--vocab_size=340", "--out=data"
        )

    @classmethod
    def prepare_tokens(cls, name, documents, vocab_size):
        for subset in ("train", "valid"):
            (cls.folder / f"{name}.{subset}.bin").write_bytes(llmc(documents))
        files = (f"--train={name}.train.bin", f"--valid={name}.valid.bin", f"--out={name}")
        cls.deeppipe("prepare", "--tokens", *files, f"--vocab_size={vocab_size}", "--eos=2")

    @classmethod
    def prepare_records(cls, name, records, valid=None):
        """In the vocabulary of `data`."""
        write_records(cls.folder / f"{name}.jsonl", records)
        flags = [f"--train={name}.jsonl", "--spm=data/spm.model", f"--out={name}"]
        if valid:
            write_records(cls.folder / f"{name}.valid.jsonl", valid)
            flags.append(f"--valid={name}.valid.jsonl")
        return cls.deeppipe("prepare", "--documents", *flags)

    def evaluate(self, run, data, *flags, **options):
        arguments = ["evaluate", f"--model={run}", f"--data={data}", "--json", *flags]
        return json.loads(self.deeppipe(*arguments, **options).stdout)

    def write_ids(self, name, lines):
        (self.folder / name).write_text("".join(" ".join(map(str, ids)) + "\n" for ids in lines))
        return f"--ids={name}"

    def scores(self, run, *flags, **options):
        lines = self.deeppipe("score", f"--model={run}", *flags, **options).stdout.splitlines()
        return [(float(line.split()[0]), int(line.split()[1])) for line in lines]
