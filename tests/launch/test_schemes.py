"""The schemes for depth keep their bits on any layout, grow, and are planned as they run."""

import json
import random

from documents import DocumentCase
from harness import Case, read_tensors
from layouts import CHUNKS, SEED, draw_layout, draw_slices

SCHEMES = {
    "sandwich": [[]],
    "keel": [[]],
    "ihc": [[], ["model.streams=2"]],
    "mhc": [[], ["model.streams=5"]],
    "attn_res": [[], ["model.residual_blocks=3"], ["model.residual_blocks=99"]],
}


class Drawn:
    def check(self, draw, norm, schedule, keys, replicas=1):
        keys = [f"model.norm={norm}", *draw.choice(SCHEMES[norm]), *keys]
        keys.append(f"train.precision={draw.choice(['fp32', 'bf16'])}")
        keys.append(f"optimizer.kind={draw.choice(['adamw', 'muon'])}")
        keys.append(f"pipeline.data_parallel={replicas}")
        run, ranks = f"{norm}.{schedule}", 2 if replicas > 1 else 3
        self.train(f"{run}.alone", *keys, ranks=replicas)
        layouts = [draw_layout(draw, one, ranks, self.layers) for one in (schedule, "zb_v")]
        with self.subTest(keys=keys, layouts=layouts):
            self.train(run, *keys, *layouts[0], "train.steps=2", ranks=ranks * replicas)
            self.train(run, *keys, *layouts[1], ranks=ranks * replicas)
            self.assert_same(run, f"{run}.alone")
            self.assertEqual(*(self.lines(r)[-1]["valid_nll"] for r in (run, f"{run}.alone")))
        return run


class LanguageModelTest(DocumentCase, Drawn):
    layers = 5

    def test_drawn_layouts_slices_replicas_and_resumes_give_the_bytes_of_one_rank(self):
        draw = random.Random(SEED)
        for norm in SCHEMES:
            sliced, whole = draw.sample(list(CHUNKS), 2)
            self.check(draw, norm, sliced, draw_slices(draw, 24, 3))
            self.check(draw, norm, whole, ["model.dropout=0.1"], replicas=draw.randint(1, 2))

    def test_they_grow_and_pass_over_layers(self):
        for norm in SCHEMES:
            self.train(norm, f"model.norm={norm}", "train.steps=30")
            grow = [f"train.init_from={norm}", "model.decoder_layers=10", "train.steps=1"]
            self.train(f"{norm}.fresh", *grow)
            self.train(f"{norm}.copy", *grow, "train.growth=copy")
            loss = self.lines(norm)[-1]["valid_nll"]
            grown = self.lines(f"{norm}.fresh")[0]["initial_valid_nll"]
            self.assertAlmostEqual(grown, loss, delta=1e-6 if norm in ("sandwich", "ihc") else 0.3)
            skipping = [norm, "data", "--skip_layers=1-3"]
            self.assertEqual(self.evaluate(*skipping, ranks=3), self.evaluate(*skipping))
            self.assertGreater(self.evaluate(*skipping)["valid_nll"], loss)
        signed = [
            name
            for name, (_, values) in read_tensors(self.export("keel.copy")).items()
            if name.endswith("norm.weight") and min(values) < 0
        ]
        self.assertEqual(signed, ["decoder.layers.9.final_post_layer_norm.weight"])

    def test_a_key_of_another_scheme_is_refused(self):
        for keys in (["model.streams=2"], ["model.norm=mhc", "model.residual_blocks=2"]):
            self.assert_refused(self.training("refused", *keys), keys[-1].partition("=")[0])

    def test_wider_messages_cost_more_and_make_auto_choose_fewer_stages(self):
        (self.folder / "slow.txtpb").write_text(
            'device: "cuda" between_hosts { gb_per_second: 25 latency_microseconds: 20 }'
        )
        keys = ["--cluster=slow.txtpb", "--ranks=8", "--json", "model.decoder_layers=128"]
        keys += ["model.encoder_layers=0", "model.hidden=512", "model.heads=8", "model.ffn=2048"]
        stages = {}
        for norm in ("pre_ln", "mhc", "attn_res"):
            answer = json.loads(self.deeppipe("plan", *keys, f"model.norm={norm}").stdout)
            stages[norm] = len(answer["partition"])
        self.assertLess(max(stages["mhc"], stages["attn_res"]), stages["pre_ln"], stages)


class TranslatorTest(Case, Drawn):
    layers = 11

    def test_drawn_layouts_give_the_bytes_and_the_translations_of_one_rank(self):
        draw = random.Random(SEED)
        for norm in SCHEMES:
            run = self.check(draw, norm, draw.choice(list(CHUNKS)), ["train.probe_every=2"])
            translate = ["translate", f"--model={run}", "--input=valid.de", "--max_tokens=5"]
            self.assertEqual(*(self.deeppipe(*translate, ranks=n).stdout for n in (1, 3)))
