"""Documents and token files become a corpus as they are, or are refused with the place at fault."""

import array
import gzip
import json
import math
import re
import shutil
from pathlib import Path

from documents import (
    DocumentCase,
    bare,
    llmc,
    megatron,
    random_documents,
    stored_tokens,
    toy_documents,
    write_jsonl,
    zstd,
)
from harness import contents

DOCUMENTS = random_documents([5, 1, 300, 17], 500)
TOKENS = ("prepare", "--tokens", "--vocab_size=500", "--eos=2")


class TextTest(DocumentCase):
    def prepared(self, files, out):
        self.deeppipe(
            "prepare", "--documents", f"--train={files}", "--spm=data/spm.model", f"--out={out}"
        )
        return stored_tokens(self.folder / out)

    def test_every_form_of_the_same_documents_gives_the_same_tokens(self):
        texts = toy_documents(self.documents, 1)
        records = (self.folder / "train.jsonl").read_bytes()
        cut = records.index(b"\n", 1000) + 9
        (forms := self.folder / "forms" / "tree" / "more").mkdir(parents=True)
        for number, text in enumerate(texts):
            name, pack = [(".txt", bytes), (".TXT.gz", gzip.compress), (".txt.zst", zstd)][
                number % 3
            ]
            folder = forms if number >= 10 else forms.parent
            (folder / f"{number:02}{name}").write_bytes(pack(text.encode("utf-8-sig")))
        (forms / ".hidden.txt").write_text("no")
        (forms / "logo.png").write_bytes(b"\0")
        files = {
            "windows.jsonl": b"\xef\xbb\xbf"
            + records.replace(b"\n", b"\r\n\r\n")
            + b'{"text": ""}',
            "a.jsonl.gz": gzip.compress(records),
            "frames.json.zst": zstd(records[:cut]) + zstd(records[cut:]),
        }
        for name, data in files.items():
            (self.folder / "forms" / name).write_bytes(data)
        for name in ("tree", *files):
            with self.subTest(name):
                self.assertEqual(
                    self.prepared(f"forms/{name}", f"{name}.out"),
                    stored_tokens(self.folder / "data"),
                )

    def test_no_gzip_member_is_lost(self):
        records = (self.folder / "train.jsonl").read_bytes()
        first, second = gzip.compress(records[:999]), gzip.compress(records[999:])
        for data in (first + b"\n" + second + b"\n", first + bytes(200_000) + second, records):
            (self.folder / "members.jsonl.gz").write_bytes(data)
            tokens = self.prepared("members.jsonl.gz", "members")
            self.assertEqual(tokens, stored_tokens(self.folder / "data"))
        lines = gzip.compress(b"a dog\n")
        for gap in (b"x", b"\x1f", b"\0" + lines[1:], lines[:-1]):
            for name, kind in (("gap.txt.gz", "--documents"), ("gap.en.gz", "--langs=en")):
                (self.folder / name).write_bytes(lines + gap + lines)
                self.assert_refused(["prepare", kind, f"--train={name}", "--out=gap"], "damaged")

    def test_each_file_is_read_once_and_validation_text_is_not_trained_on(self):
        texts = toy_documents(4, 3)
        for number, name in enumerate(("b/0.txt", "b/1.txt", "c.txt", "held/out.txt")):
            (path := self.folder / "nest" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(texts[number])
        for link, target in (
            ("a", "b"),
            ("b/up", ".."),
            ("0.txt", "c.txt"),
            ("v.txt", "held/out.txt"),
        ):
            (self.folder / "nest" / link).symlink_to(target)
        (self.folder / "nest/hard.txt").hardlink_to(self.folder / "nest/b/0.txt")
        write_jsonl(self.folder / "three.jsonl", texts[:3])
        prepare = ("prepare", "--documents", "--spm=data/spm.model", "--train=nest")
        log = self.deeppipe(*prepare, "--valid=nest/held", "--out=nested").stderr
        self.assertIn("only validated on", log)
        self.assertEqual(
            stored_tokens(self.folder / "nested"), self.prepared("three.jsonl", "three")
        )
        self.assert_refused([*prepare, "--valid=./nest/", "--out=none"], "nothing is left")
        printed = self.deeppipe(*prepare, "--valid=three.jsonl", "--out=copies").stdout
        self.assertIn("3 document(s) are in training too", printed)

    def test_records_are_read_as_python_writes_them(self):
        odd = {"score": math.nan, "range": [-math.inf, math.inf], "note": "\ud83d NaN \\ud83d"}
        records = [
            json.dumps({"text": text, **odd}) for text in ("NaN \U0001f600", "a\udc00\ud83db")
        ]
        (self.folder / "python.jsonl").write_text(
            "\n".join([*records, '{"n": 1e999, "text": "c"}'])
        )
        write_jsonl(self.folder / "strict.jsonl", ["NaN \U0001f600", "a\ufffd\ufffdb", "c"])
        self.assertEqual(
            self.prepared("python.jsonl", "python"), self.prepared("strict.jsonl", "strict")
        )

    def test_a_line_with_the_end_of_text_ends_a_document(self):
        texts = ["def apple\n", "total\r\n", "say <|endoftext|> here\n"]
        markers = ["<|endoftext|>\n", "<|endoftext|>\r\n", "<|endoftext|>\n\n"]
        stories = "".join(text + marker for text, marker in zip(texts, markers, strict=True))
        (self.folder / "stories.txt").write_bytes(stories.encode())
        write_jsonl(self.folder / "stories.jsonl", texts)
        self.assertEqual(
            self.prepared("stories.txt", "tales"), self.prepared("stories.jsonl", "each")
        )

    def test_a_long_document_has_the_tokens_of_its_lines(self):
        text = "".join(toy_documents(700, 3))
        self.assertGreater(len(text), 2 << 16)
        (self.folder / "long.txt").write_text(text)
        write_jsonl(self.folder / "lines.jsonl", re.findall(".*\n", text))
        lines = [token for token in self.prepared("lines.jsonl", "lines") if token != 2]
        self.assertEqual(self.prepared("long.txt", "long"), [*lines, 2])

    def test_bad_text_is_refused_with_its_place_and_changes_nothing(self):
        good = b'{"text": "a"}\n'
        before = contents(self.folder / "data")
        for name, data, words in [
            ("cut.jsonl", good * 2 + b'{"text": "a', ["cut.jsonl:3", "JSON"]),
            ("field.jsonl", good + b'{"content": "a"}\n', ["field.jsonl:2", '"text"']),
            ("number.jsonl", b'{"text": 1}\n', ["number.jsonl:1", '"text"']),
            ("array.jsonl", b'[{"text": "a"}]', ["array.jsonl:1", "JSON array"]),
            ("pretty.jsonl", b'[\n {"text": "a"}\n]', ["pretty.jsonl:1", "JSON array"]),
            ("string.jsonl", b'"a"\n', ["string.jsonl:1", "not an object"]),
            ("latin.txt", b"a\nb\n\xe4\n", ["latin.txt:3", "UTF-8"]),
            ("wide.txt", "ab".encode("utf-16"), ["wide.txt:1", "UTF-8"]),
            ("cut.jsonl.gz", gzip.compress(good * 9)[:-9], ["cut.jsonl.gz", "cut-off"]),
            ("cut.jsonl.zst", zstd(good * 9)[:-14], ["cut.jsonl.zst", "cut-off"]),
            ("none.jsonl.zst", b"", ["none.jsonl.zst", "cut-off"]),
            ("one.txt.gz", b"\x1f", ["one.txt.gz", "cut-off"]),
            ("empty.txt", b"", ["empty.txt", "empty"]),
            ("table.parquet", b"PAR1", ["table.parquet", "tokenize_text.py"]),
        ]:
            (self.folder / name).write_bytes(data)
            with self.subTest(name):
                self.assert_refused(
                    ["prepare", "--documents", f"--train={name}", "--out=data", "--overwrite"],
                    *words,
                )
        self.assertEqual(contents(self.folder / "data"), before)

    def test_a_vocabulary_that_loses_whitespace_is_refused(self):
        spm = Path(__file__).resolve().parents[1] / "data/corpus_v1/spm.model"
        self.assert_refused(
            ["prepare", "--documents", "--train=train.jsonl", f"--spm={spm}", "--out=lost"],
            "newlines",
        )

    def test_an_epoch_has_every_token_in_full_microbatches_with_any_window(self):
        tokens = len(stored_tokens(self.folder / "data"))
        self.assertIn(f"30 document(s) from 1 file(s), {tokens} tokens", self.report.stdout)
        for window, capacity in ((110, 330), (7, 64)):
            keys = (f"train.sequence_tokens={window}", f"train.microbatch_tokens={capacity}")
            self.train(run := f"epoch{window}", "train.epochs=1", "train.microbatches=2", *keys)
            counts = [line["target_tokens"] for line in self.lines(run)]
            self.assertEqual(sum(counts), tokens)
            self.assertEqual(set(counts[:-2]), {2 * capacity})
            plan = [
                "plan",
                "--config=config.txtpb",
                "--data=data",
                "--ranks=1",
                "train.epochs=1",
                "train.microbatches=2",
            ]
            (self.folder / "cluster").write_text('device: "cpu"')
            self.assertIn(
                f"{len(counts)} steps take", self.deeppipe(*plan, *keys, "--cluster=cluster").stdout
            )

    def test_a_resume_with_a_longer_window_fits_its_microbatch_to_it(self):
        self.train("longer", "train.steps=1", "train.microbatches=1")
        self.train("longer", "train.steps=2", "train.microbatches=1", "train.sequence_tokens=400")
        self.assertEqual([line["target_tokens"] for line in self.lines("longer")], [330, 400])

    def test_validation_reports_perplexity_and_bits_a_byte(self):
        self.train("bits", "train.sequence_tokens=600")
        last = self.lines("bits")[-1]
        nats = -sum(score for score, _ in self.scores("bits", "--tgt=valid.jsonl"))
        size = len("".join(toy_documents(4, 2)).encode())
        self.assertAlmostEqual(last["valid_bits_per_byte"], nats / math.log(2) / size, places=5)
        self.assertAlmostEqual(last["valid_perplexity"], math.exp(last["valid_nll"]))
        self.assertEqual(last["loss"], last["nll"])

    def test_the_shape_alone_is_enough(self):
        shape = ("--data=data", "model.encoder_layers=0", "model.decoder_layers=1")
        (self.folder / "cluster").write_text('device: "cpu"')
        planned = self.deeppipe("plan", "--ranks=1", "--cluster=cluster", *shape).stdout
        self.assertIn("8 micro-batches of 2048 tokens", planned)

    def test_score_cuts_documents_into_the_windows_of_validation(self):
        def nll(run, *keys, **options):
            scores = self.scores(run, "--tgt=valid.jsonl", *keys, **options)
            return -sum(score for score, _ in scores) / sum(count for _, count in scores)

        for window in (16, 50):
            self.train(run := f"w{window}", f"train.sequence_tokens={window}", "optimizer.lr=0")
            self.assertAlmostEqual(nll(run), self.lines(run)[-1]["valid_nll"], places=5)
        self.assertNotAlmostEqual(nll("w16"), nll("w50"), places=4)
        self.assertAlmostEqual(
            nll("w16", "train.sequence_tokens=50", ranks=3), nll("w50"), places=5
        )

    def test_generate_goes_on_from_half_a_window_and_refuses_a_longer_prompt(self):
        self.train("short", "train.sequence_tokens=12", "train.steps=0")

        def generate(ids, count, *more, **options):
            flags = ("--model=short", self.write_ids("start", [ids]), f"--max_tokens={count}")
            done = self.deeppipe("generate", *flags, *more, **options)
            return list(map(int, done.stdout.split())), "window" in done.stderr

        full, warned = generate([9, 8, 7], 10)
        self.assertEqual((len(full), warned), (13, False))
        rest, _ = generate(full[-6:], 5)
        self.assertEqual(generate([9, 8, 7], 15, ranks=2), (full + rest[6:], True))
        self.assertEqual(len(generate([9], 100, "--beam=2")[0]), 101)
        too_long = ["generate", "--model=short", self.write_ids("prompt", [full])]
        self.assert_refused(too_long, "13 tokens", "window has 12")
        self.assertFalse(generate(full, 5, "train.sequence_tokens=20")[1])

    def test_a_model_learns_newlines_and_indentation_and_writes_them(self):
        keys = ["model.decoder_layers=2", "optimizer.lr=0.02", "train.microbatches=1"]
        self.train("writer", "train.steps=200", "runtime.threads=1", *keys)
        (self.folder / "prompts").write_bytes(
            b"\xef\xbb\xbfdef total(count):\r\ndef apple(index):\n"
        )
        generate = ["generate", "--model=writer", "--max_tokens=30", "--input=prompts"]
        lines = list(map(json.loads, self.deeppipe(*generate, "--json").stdout.splitlines()))
        self.assertEqual(
            [line["prompt"] for line in lines], ["def total(count):", "def apple(index):"]
        )
        for line in lines:
            self.assertRegex(line["continuation"], r"^\n    if \w+:\n\treturn  \w+\n\n")
        whole = "".join(line["prompt"] + line["continuation"] + "\n" for line in lines)
        self.assertEqual(self.deeppipe(*generate).stdout, whole)
        for prompt in ("def", "def total(count):\n    if"):
            plain, spaced = (
                self.deeppipe(*generate[:3], f"--prompt={prompt}{end}").stdout for end in ("", " ")
            )
            self.assertEqual(spaced, plain)
        sampled = self.deeppipe(*generate, "--temperature=2").stdout
        self.assertNotEqual(sampled, whole)
        self.assertEqual(self.deeppipe(*generate, "--temperature=2", ranks=3).stdout, sampled)

    def test_damage_to_a_prepared_corpus_is_found_before_the_first_step(self):
        for kind in ("tokens", "ends"):
            shutil.copytree(self.folder / "data", copy := self.folder / f"damaged-{kind}")
            file = next(copy.glob(f"train.{kind}.*"))
            data = bytearray(file.read_bytes())
            data[40] ^= 1
            file.write_bytes(data)
            self.assert_refused(self.training("never", f"--data={copy}"), file.name, "damaged")


class TokenTest(DocumentCase):
    @classmethod
    def fill_folder(cls):
        (cls.folder / "config.txtpb").write_text(cls.config)

    def test_every_format_gives_the_same_corpus(self):
        numpy = b"{'descr': '<u2', 'fortran_order': False, 'shape': (327,), }".ljust(117) + b"\n"
        forms = [
            ({"a.bin": llmc(DOCUMENTS)}, "a.bin"),
            ({"b.bin": llmc(DOCUMENTS, "I")}, "b.bin"),
            ({"c.bin": bare(DOCUMENTS)}, "c.bin", "--token_bytes=2"),
            ({"d.npy": bare(DOCUMENTS, "I")}, "d.npy", "--token_bytes=4"),
            ({"wide.bin": bare(DOCUMENTS, "q")}, "wide.bin", "--token_bytes=8"),
            ({"e.npy": b"\x93NUMPY\1\0\x76\0" + numpy + bare(DOCUMENTS)}, "e.npy"),
            (dict(zip(("f.idx", "f.bin"), megatron(DOCUMENTS), strict=True)), "f.idx"),
            (
                dict(
                    zip(
                        ("g.idx", "g.bin"),
                        megatron([[*ids, 2] for ids in DOCUMENTS], "i"),
                        strict=True,
                    )
                ),
                "g",
            ),
            ({"h.bin": llmc(DOCUMENTS[:2]), "i.bin": llmc(DOCUMENTS[2:])}, "h.bin,i.bin"),
        ]
        manifests = set()
        for files, names, *flags in forms:
            for name, data in files.items():
                (self.folder / name).write_bytes(data)
            self.deeppipe(*TOKENS, f"--train={names}", "--out=same", *flags)
            manifests.add((self.folder / "same/corpus.txtpb").read_text())
        self.assertEqual(len(manifests), 1)
        self.assertEqual(
            array.array("H", stored_tokens(self.folder / "same")).tobytes(), bare(DOCUMENTS)
        )

    def test_empty_documents_are_left_out_and_counted_in_every_format(self):
        gaps = [DOCUMENTS[0], [], [], *DOCUMENTS[1:3], [], DOCUMENTS[3]]
        for files, *flags in [
            ({"gaps.bin": llmc(gaps)},),
            ({"gaps.bin": bare(gaps)}, "--token_bytes=2"),
            (dict(zip(("no.idx", "no.bin"), megatron(gaps), strict=True)),),
            (dict(zip(("e.idx", "e.bin"), megatron([[*ids, 2] for ids in gaps]), strict=True)),),
        ]:
            for name, data in files.items():
                (self.folder / name).write_bytes(data)
            printed = self.deeppipe(*TOKENS, f"--train={name}", "--out=gaps", *flags).stdout
            self.assertIn("3 empty document(s)", printed)
            tokens = array.array("H", stored_tokens(self.folder / "gaps"))
            self.assertEqual(tokens.tobytes(), bare(DOCUMENTS))

    def test_a_stored_corpus_opens_and_is_what_its_tokens_still_give(self):
        shutil.copytree(Path(__file__).with_name("stored") / "documents_v2", self.folder / "old")
        self.train("on_old", "--data=old", "train.steps=1")
        self.assertEqual(self.lines("on_old")[0]["target_tokens"], 7)
        (self.folder / "again.bin").write_bytes(bare([[5, 6, 7], [8, 499]]))
        self.deeppipe(*TOKENS, "--train=again.bin", "--token_bytes=2", "--out=old")

    def test_a_tiny_alphabet_is_not_taken_for_four_byte_tokens(self):
        (self.folder / "bases.bin").write_bytes(array.array("H", [2, 0, 3, 1] * 100).tobytes())
        flags = ["--train=bases.bin", "--vocab_size=5", "--eos=4", "--token_bytes=2", "--add_eos"]
        printed = self.deeppipe("prepare", "--tokens", *flags, "--out=bases").stdout
        self.assertIn("401 tokens", printed)
        masked = ["--data=bases", "model.encoder_layers=2", "model.decoder_layers=0"]
        self.assert_refused(self.training("masked", *masked), "mask")

    def test_bad_files_are_refused_with_their_place(self):
        index, tokens = megatron(DOCUMENTS)
        for files, flags, words in [
            ({"id.bin": llmc([[4, 500]])}, [], ["id.bin", "token 2", "byte 1028", "500"]),
            ({"cut.bin": llmc(DOCUMENTS)[:-2]}, [], ["cut.bin", "cut off", "1676"]),
            ({"long.bin": llmc(DOCUMENTS) + b"\3\0"}, [], ["long.bin", "1678"]),
            ({"bare.bin": bare(DOCUMENTS)}, [], ["bare.bin", "--token_bytes"]),
            ({"odd.bin": bare(DOCUMENTS)[:-1]}, ["--token_bytes=2"], ["odd.bin", "cut off"]),
            ({"four.bin": bare(DOCUMENTS, "I")}, ["--token_bytes=2"], ["--token_bytes=4"]),
            ({"eight.bin": bare(DOCUMENTS, "q")}, ["--token_bytes=2"], ["--token_bytes=8"]),
            ({"eight.bin": bare(DOCUMENTS, "q")}, ["--token_bytes=4"], ["--token_bytes=8"]),
            ({"few.bin": bare(DOCUMENTS[:2], "q")}, ["--token_bytes=4"], ["--token_bytes=8"]),
            ({"two.bin": bare([[5, 400, 7]])}, ["--token_bytes=4"], ["smaller --token_bytes"]),
            (
                {"far.bin": bare(DOCUMENTS)},
                ["--token_bytes=2", "--vocab_size=128256", "--eos=128001"],
                ["cannot occur"],
            ),
            ({"never.bin": llmc(DOCUMENTS)}, ["--eos=1"], ["--eos=1 never occurs"]),
            ({"gz.bin": gzip.compress(bare(DOCUMENTS))}, ["--token_bytes=2"], ["gzip"]),
            ({"zst.bin": zstd(bare(DOCUMENTS))}, ["--token_bytes=2"], ["zstd"]),
            ({"ends.bin": bare([[], []])}, ["--token_bytes=2"], ["empty"]),
            (
                {"q.idx": index, "q.bin": tokens},
                ["--vocab_size=128256", "--eos=128001"],
                ["cannot occur"],
            ),
            (
                {"r.bin": llmc([[5, 6]]), "s.bin": llmc([[5, 7]])},
                ["--valid=s.bin", "--eos=7"],
                ["never occurs"],
            ),
            ({"m.idx": index[:-3], "m.bin": tokens}, [], ["m.idx", "cut off"]),
            ({"n.idx": index, "n.bin": tokens[:-2]}, [], ["n.bin", "cut off"]),
            ({"p.idx": index, "p.bin": tokens}, ["--train=p.bin,p.idx"], ["p.idx", "twice"]),
            ({"o.idx": index}, [], ["o.bin"]),
        ]:
            for name, data in files.items():
                (self.folder / name).write_bytes(data)
            with self.subTest(name := next(iter(files))):
                self.assert_refused([*TOKENS, f"--train={name}", "--out=bad", *flags], *words)
        self.assertFalse((self.folder / "bad").exists())
        self.assert_refused(["prepare", "--tokens", "--train=id.bin", "--out=bad"], "--eos")

    def test_attention_stops_at_a_documents_edge_and_a_window_opens_with_the_token_before(self):
        self.prepare_tokens("data", DOCUMENTS, 500)
        self.train("edges", "train.microbatch_tokens=256")
        framed = [[2, *ids, 2] for ids in DOCUMENTS]
        windows = [ids[at : at + 111] for ids in framed for at in range(0, len(ids) - 1, 110)]
        scores = [self.scores("edges", self.write_ids("one", [ids]))[0] for ids in windows]
        nll = -sum(score for score, _ in scores) / sum(count for _, count in scores)
        self.assertAlmostEqual(self.lines("edges")[-1]["valid_nll"], nll, places=5)
        self.assertNotIn("valid_bits_per_byte", self.lines("edges")[-1])

        whole = self.scores("edges", self.write_ids("whole", framed), ranks=2)
        self.assertEqual([count for _, count in whole], [len(ids) - 1 for ids in framed])
        self.assertAlmostEqual(sum(one for one, _ in whole), sum(one for one, _ in scores), 3)

        together = self.scores("edges", self.write_ids("all", [[7], *windows, []]), ranks=2)
        self.assertEqual(together, [(0, 0), *scores, (0, 0)])
        self.assert_refused(
            ["score", "--model=edges", self.write_ids("big", [[1], [500]])], "big:2"
        )
        self.assert_refused(["generate", "--model=edges", "--prompt=a"], "--ids")
        generate = [
            "generate",
            "--model=edges",
            self.write_ids("start", [[9, 8], [7]]),
            "--max_tokens=3",
        ]
        self.assertRegex(self.deeppipe(*generate).stdout, r"^9 8( \d+){3}\n7( \d+){3}\n$")
        self.prepare_tokens("other", DOCUMENTS, 501)
        self.assert_refused(
            self.training("tuned", "--data=other", "train.init_from=edges"), "--vocab_size=500"
        )
