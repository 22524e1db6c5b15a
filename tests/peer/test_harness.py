"""lm-evaluation-harness gives an export the bits a byte that `evaluate` gives its run."""

import os
from pathlib import Path

from documents import DocumentCase, write_jsonl


class HarnessTest(DocumentCase):
    @classmethod
    def fill_folder(cls):
        pages = [path.read_text() for path in sorted(Path("docs").glob("*.md"))]
        (cls.folder / "config.txtpb").write_text(cls.config)
        write_jsonl(cls.folder / "train.jsonl", pages[3:])
        write_jsonl(cls.folder / "valid.jsonl", [page[:1000] for page in pages[:3]])
        files = ("--train=train.jsonl", "--valid=valid.jsonl")
        cls.deeppipe("prepare", "--documents", *files, "--vocab_size=1100", "--out=data")

    def test_it_agrees_within_a_hundredth_on_documents_that_fit_one_window(self):
        os.environ["HF_DATASETS_CACHE"] = str(self.folder / "datasets")
        os.environ["HF_HUB_OFFLINE"] = "1"
        import lm_eval

        self.train("run", "model.norm=pre_ln", "train.sequence_tokens=800", "train.steps=60")
        folder = self.export("run", "--format=transformers").parent
        task = {
            "task": "local",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(self.folder / "valid.jsonl")}},
            "test_split": "test",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{text}}",
            "metric_list": [{"metric": "bits_per_byte"}],
        }
        results = lm_eval.simple_evaluate("hf", {"pretrained": str(folder)}, [task], device="cpu")
        theirs = results["results"]["local"]["bits_per_byte,none"]
        ours = self.evaluate("run", "data")["valid_bits_per_byte"]
        print(f"bits a byte: {ours:.4f}, and {theirs:.4f} in the harness")
        self.assertAlmostEqual(ours / theirs, 1, delta=0.01)
