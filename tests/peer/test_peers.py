"""What other projects' code makes of our output. It needs the packages of `tools/venv.sh peer`."""

import random
import struct

import peer
import peer_decoding
import sentencepiece
import torch
from harness import Case
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_corpus import toy_pairs

# Half trained, so that outputs differ in length and are often wrong.
TRAINING = [
    "train.steps=300",
    "train.microbatches=2",
    "optimizer.warmup_steps=100",
    "runtime.threads=1",
]


class PeerTest(Case):
    pairs = 1000

    def load(self, run):
        folder = self.export(run).parent
        return peer.load(folder), sentencepiece.SentencePieceProcessor(str(folder / "spm.model"))

    def test_greedy_translations_equal_torchscales(self):
        lines = [german for german, _ in toy_pairs(100, random.Random(3))]
        for norm in ("deepnorm", "pre_ln"):
            self.train(norm, *TRAINING, f"model.norm={norm}")
            translate = ["translate", f"--model={norm}", "--beam=1"]
            ours = self.deeppipe(*translate, stdin="\n".join(lines), ranks=3).stdout.splitlines()
            theirs = peer_decoding.translate(*self.load(norm), lines, batch=32)
            self.assertGreater(len(set(theirs)), 3)
            self.assertGreaterEqual(sum(a == b for a, b in zip(ours, theirs, strict=True)), 95)

    def test_a_wide_beam_finds_the_best_of_all_short_sentences(self):
        self.train("wide", *TRAINING)
        model, vocabulary = self.load("wide")
        eos = model.shape.eos_id
        pieces = [piece for piece in range(model.shape.vocab_size) if piece != eos]
        sentences = [[], *([a] for a in pieces), *([a, b] for a in pieces for b in pieces)]
        lines = [german for german, _ in toy_pairs(3, random.Random(4))]
        beam = [f"--beam={len(sentences)}", f"train.microbatch_tokens={len(sentences)}"]
        translate = ["translate", "--model=wide", "--max_tokens=3", *beam]
        ours = self.deeppipe(*translate, stdin="\n".join(lines)).stdout.splitlines()
        for line, found in zip(lines, ours, strict=True):
            source = [*vocabulary.encode(line), eos]
            scores = model.scores(peer.make_batch([(source, [*s, eos]) for s in sentences]))
            best = (scores / torch.tensor([len(s) + 1 for s in sentences])).argmax()
            self.assertEqual(found, vocabulary.decode(sentences[best]).strip())

    def test_greedy_continuations_equal_torchscales(self):
        self.prepare("english", "--langs=en")
        self.train("lm", *TRAINING, "--data=english", "model.encoder_layers=0")
        model, vocabulary = self.load("lm")
        for prompt in ("the dog", "an old woman hides the", "our"):
            generate = ["generate", "--model=lm", f"--prompt={prompt}", "--max_tokens=40"]
            theirs = peer_decoding.greedy(model, [[]], [40], vocabulary.encode(prompt))[0]
            ours = self.deeppipe(*generate).stdout
            self.assertEqual(ours.split(), vocabulary.decode(theirs).split())
            self.assertGreater(len(ours), len(prompt) + 2)

    def test_weights_that_torchscale_made_are_imported(self):
        self.train("frame", "train.steps=0")
        model, vocabulary = self.load("frame")
        torch.manual_seed(1)
        model = peer.Peer(model.shape).eval()
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        save_file(weights, self.folder / "frame.export/model.safetensors")
        self.deeppipe("import", "--from=frame.export", "--out=theirs")
        score = self.deeppipe("score", "--model=theirs", "--src=valid.de", "--tgt=valid.en").stdout
        pairs = [
            [[*vocabulary.encode(side), 2] for side in pair]
            for pair in toy_pairs(12, random.Random(2))
        ]
        ours = torch.tensor([float(line.split()[0]) for line in score.splitlines()]).double()
        torch.testing.assert_close(ours, model.scores(peer.make_batch(pairs)), rtol=1e-5, atol=0)

    def test_tensorboard_reads_the_values_of_the_metrics_across_a_fall_back(self):
        self.train("board", "train.checkpoint_every=2", ranks=2)
        (self.folder / "board/checkpoints/step-00000004/manifest.bin").unlink()
        self.train("board", "train.steps=5", "optimizer.lr=0.001", ranks=2)
        events = EventAccumulator(str(self.folder / "board/tensorboard")).Reload()
        lines = self.lines("board")
        tags = ["loss", "grad_norm", "tokens_per_second", "mfu", "bubble", "memory_bytes"]
        expected = {tag: [line[tag] for line in lines] for tag in tags}
        expected["busy_seconds/1"] = [line["busy_seconds"][1] for line in lines]
        for tag, values in expected.items():
            rounded = struct.unpack("5f", struct.pack("5f", *values))
            read = [(event.step, event.value) for event in events.Scalars(tag)]
            self.assertEqual(read, list(enumerate(rounded, start=1)), tag)
