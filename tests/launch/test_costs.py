"""Ten times the work costs about ten times as much. Bytes are counted, since times would vary."""

import re
import shutil
from pathlib import Path

from harness import Case

CLUSTER = Path(__file__).resolve().parents[2] / "examples/clusters/h100.txtpb"
# The kernel adds a finished child's counts to its parent's.
COUNTED = [(["sh", "-c", '"$@" >&2 && cat /proc/$$/io', "sh"], [])]
TINY = ("model.encoder_layers=0", "model.decoder_layers=1", "model.hidden=8", "model.ffn=8")


class CostTest(Case):
    def assert_linear(self, arguments_for):
        moved = []
        for count in (10, 100):
            counts = self.deeppipe(*arguments_for(count), ranks=COUNTED).stdout
            moved.append(sum(map(int, re.findall(r"[rw]char: (\d+)", counts))))
        self.assertLess(moved[0], moved[1])
        self.assertLess(moved[1], 12 * moved[0])

    def test_a_save_does_not_read_the_checkpoints_before_it(self):
        keys = (*TINY, "train.checkpoint_every=1", "train.keep_checkpoints=100")
        self.assert_linear(
            lambda steps: self.training(f"run{steps}", *keys, f"train.steps={steps}")
        )

    def test_a_study_does_not_write_its_report_after_each_sweep(self):
        shutil.copy(CLUSTER, self.folder)

        def study(count):
            sweep = 'sweeps {{ depth: {} ranks: 1 cluster: "h100.txtpb" }}\n'.format
            config = self.folder / f"{count}.txtpb"
            config.write_text("".join(sweep(2 + number) for number in range(count)))
            return ("study", f"--config={config}", f"--out=study{count}")

        self.assert_linear(study)
