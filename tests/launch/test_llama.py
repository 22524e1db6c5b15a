"""The Llama block and today's recipe, on documents."""

import math
import random

from documents import DocumentCase
from harness import NORMS, read_tensors
from layouts import CHUNKS, SEED, draw_layout

LAYERS = 5


class LlamaTest(DocumentCase):
    def test_drawn_models_layouts_and_resumes_give_the_bytes_of_one_pipeline_rank(self):
        draw = random.Random(SEED)
        for number, (norm, schedule) in enumerate(
            zip(NORMS, draw.sample(list(CHUNKS) * 2, len(NORMS)), strict=True)
        ):
            replicas = 2 if number == 0 else 1
            keys = [
                f"model.norm={norm}",
                f"model.kv_heads={draw.choice([1, 2, 4])}",
                f"model.qk_norm={draw.choice(['true', 'false'])}",
                f"model.dropout={draw.choice([0, 0.1])}",
                f"train.precision={('fp32', 'bf16')[number % 2]}",
                f"train.sequence_tokens={draw.choice([20, 110, 200])}",
                "train.microbatch_tokens=220",
                f"pipeline.data_parallel={replicas}",
            ]
            self.train(f"alone{number}", *keys, ranks=replicas)
            layout = draw_layout(draw, schedule, ranks := 2 if replicas > 1 else 3, LAYERS)
            with self.subTest(keys=keys, layout=layout):
                self.train(run := f"spread{number}", *keys, "train.steps=1", ranks=replicas)
                self.train(run, *keys, *layout, ranks=ranks * replicas)
                self.assert_same(run, f"alone{number}")

    def test_wsd_and_cosine_fall_towards_their_floor(self):
        keys = ["train.steps=20", "optimizer.warmup_steps=2", "optimizer.final_lr_share=0.1"]
        keys += ["optimizer.lr=0.01", "train.microbatches=1", "model.decoder_layers=1"]
        falls = {
            "wsd": [1] * 14 + [1 - math.sqrt(step / 4) for step in range(4)],
            "cosine": [(1 + math.cos(math.pi * step / 18)) / 2 for step in range(18)],
        }
        for schedule, shares in falls.items():
            self.train(schedule, f"optimizer.schedule={schedule}", *keys)
            expected = [0.5, 1, *(0.1 + 0.9 * share for share in shares)]
            for line, share in zip(self.lines(schedule), expected, strict=True):
                self.assertAlmostEqual(line["lr"], 0.01 * share, places=12)

    def test_gains_decay_only_if_that_is_asked_for(self):
        # So large an epsilon leaves nothing of the update but the decay.
        keys = [
            "train.steps=1",
            "optimizer.eps=1e20",
            "optimizer.lr=0.5",
            "optimizer.weight_decay=1",
        ]
        deepnet = ["model.block=deepnet", "model.kv_heads=4"]
        for number, (more, gain) in enumerate(
            [([], 1), (["optimizer.decay_vectors=true"], 0.5), (deepnet, 0.5)]
        ):
            self.train(run := f"decay{number}", *keys, *more)
            _, gains = read_tensors(self.export(run))["decoder.layers.0.final_layer_norm.weight"]
            self.assertEqual(set(gains), {gain})

    def test_a_grown_pre_ln_model_starts_as_it_ended_and_then_trains_its_new_layers(self):
        self.train("small", "model.norm=pre_ln", "model.qk_norm=true")
        grow = ["train.init_from=small", "model.decoder_layers=13"]
        self.train("grown", *grow, "train.steps=0")
        self.assertEqual(*(self.scores(run, "--tgt=valid.jsonl") for run in ("small", "grown")))
        self.train("grown", *grow, "train.steps=1")
        self.assertTrue(
            any(read_tensors(self.export("grown"))["decoder.layers.0.ffn.down_proj.weight"][1])
        )

    def test_an_export_comes_back_with_its_settings_and_its_whitespace(self):
        self.train("first", "model.rope_theta=500", "model.norm_eps=0.01", "model.qk_norm=true")
        self.deeppipe("import", f"--from={self.export('first').parent}", "--out=second")
        self.assertEqual(*(self.scores(run, "--tgt=valid.jsonl") for run in ("first", "second")))

    def test_keys_that_do_not_suit_the_block_are_refused(self):
        for keys, word in [
            (["model.kv_heads=3"], "model.kv_heads"),
            (["model.hidden=28"], "even"),
            (["model.activation=gelu"], "SwiGLU"),
            (["model.block=deepnet"], "model.block=llama"),
            (["train.microbatch_tokens=64"], "train.sequence_tokens"),
        ]:
            with self.subTest(keys):
                self.assert_refused(self.training("refused", *keys), word)
