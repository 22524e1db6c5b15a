"""Prompts and a user's turns are read, and only the answers count in the loss."""

import math

from documents import DocumentCase, llmc, marked, random_documents, toy_answers, write_records

# The id 2 ends every turn.
CHATS = [[-1, -9, -8, -2, -1, 7, 6, 2, -5, -1, -9, -2, -1, 8, 2, -5], [-1, -7, -2, -1, 9, 9, 2]]


class AnswerTest(DocumentCase):
    def prepare_file(self, name, data, **options):
        (self.folder / f"{name}.bin").write_bytes(data)
        flags = [f"--train={name}.bin", "--vocab_size=40", "--eos=2", f"--out={name}"]
        return self.deeppipe("prepare", "--tokens", *flags, **options)

    def test_a_records_loss_is_that_of_its_completion_after_its_prompt(self):
        records = toy_answers(6, 1)
        self.assertIn("are answers", self.prepare_records("asked", records, records[:2]).stdout)
        self.train("start", "train.steps=0")
        self.train("asked.run", "--data=asked", "train.init_from=start", "train.steps=1")
        answers = self.scores("start", "--tgt=asked.jsonl")
        line = self.lines("asked.run")[0]
        self.assertEqual(line["target_tokens"], sum(count for _, count in answers))
        self.assertAlmostEqual(line["nll"] * line["target_tokens"], -sum(s for s, _ in answers), 3)
        self.assertLessEqual(max(count for _, count in answers), 3)
        text_bytes = sum(len(record["completion"].encode()) for record in records[:2])
        nats = line["valid_nll"] * line["valid_tokens"]
        self.assertAlmostEqual(line["valid_bits_per_byte"], nats / math.log(2) / text_bytes)
        written = self.deeppipe(
            "generate", "--model=start", "--input=asked.jsonl", "--max_tokens=1"
        )
        self.assertTrue(written.stdout.startswith(records[0]["prompt"]))

    def test_a_conversation_is_one_document_that_opens_with_its_own_first_token(self):
        self.assertIn("2 document(s)", self.prepare_file("chats", marked(CHATS)).stdout)
        self.train("fresh", "--data=chats", "train.steps=0")
        self.train("talked", "--data=chats", "train.steps=1")
        prefixes = [
            [abs(token) for token in ids[: end + more]]
            for ids in CHATS
            for end in range(len(ids))
            for more in (0, 1)
            if ids[end] > 0
        ]
        scores = [score for score, _ in self.scores("fresh", self.write_ids("ids", prefixes))]
        line = self.lines("talked")[0]
        self.assertEqual(line["target_tokens"], 8)
        self.assertAlmostEqual(8 * line["nll"], sum(scores[::2]) - sum(scores[1::2]), places=3)

    def test_no_chat_that_fits_a_window_is_cut_to_fill_one(self):
        self.prepare_file(
            "many", marked([[-1, -3 - n % 30, *[-4] * 9, 7, 8, 2] for n in range(60)])
        )
        keys = ["--data=many", "train.sequence_tokens=20", "train.microbatch_tokens=20"]
        self.train("whole", *keys, "train.microbatches=4")
        self.assertEqual([line["target_tokens"] for line in self.lines("whole")], [12] * 4)

    def test_a_step_without_an_answer_changes_nothing_and_the_run_goes_on(self):
        self.prepare_records("long", toy_answers(3, 2, repeats=20))
        keys = ["--data=long", "train.sequence_tokens=8", "train.microbatch_tokens=8"]
        keys += ["train.microbatches=1", "train.checkpoint_every=1", "train.keep_checkpoints=40"]
        log = self.train("sparse", *keys, "train.steps=30", ranks=2).stderr
        self.assertIn("3 document(s) with prompts are longer", log)
        lines = self.lines("sparse")
        self.assertTrue(
            all(math.isfinite(line["loss"]) and "skipped" not in line for line in lines)
        )
        first = next(line["step"] for line in lines if line["target_tokens"])
        empty = next(line["step"] for line in lines[first:] if not line["target_tokens"])
        weights = [self.export("sparse", f"--checkpoint={empty - n}").read_bytes() for n in (0, 1)]
        self.assertTrue(weights[0] == weights[1])

    def test_plain_tokens_whose_end_of_sentence_ends_turns_draw_a_warning(self):
        words = random_documents([5] * 40, 40)
        turns = [[*[5] * (n % 4 > 0), 1, 3 + n % 2, *own] for n, own in enumerate(words)]
        self.assertIn("each turn has become a document", self.prepare_file("t", llmc(turns)).stderr)
        self.assertNotIn(
            "warning", self.prepare_file("b", llmc([[1, *own] for own in words])).stderr
        )

    def test_bad_records_and_marks_are_refused_with_their_place(self):
        for record, word in [
            ({"prompt": "a"}, '"completion"'),
            ({"completion": "a"}, '"prompt"'),
            ({"prompt": ["a"], "completion": "b"}, '"prompt"'),
            ({"text": "a", "prompt": "b", "completion": "c"}, "both"),
            ({"messages": [], "prompt": "a"}, "tokenize_text.py"),
        ]:
            write_records(self.folder / "bad.jsonl", [{"text": "a", "prompt": "b"}, record])
            prepare = ["prepare", "--documents", "--train=bad.jsonl", "--spm=data/spm.model"]
            self.assert_refused([*prepare, "--out=bad"], "bad.jsonl:2", word)
        for chat in ([-1, -5], [1, 5]):
            error = self.prepare_file("bad", marked([CHATS[0], chat]), status=2).stderr
            self.assertIn("document 2", error)
        self.prepare_records("encoded", toy_answers(4, 1))
        keys = ["--data=encoded", "model.encoder_layers=2", "model.decoder_layers=0"]
        self.assert_refused(self.training("encoder", *keys), "prompts")
