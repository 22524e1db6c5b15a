#!/usr/bin/env python3
"""Converts a folder that `deeppipe export` wrote, in its default format, for CTranslate2.

Example: python3 to_ctranslate2.py --model=exported --out=fast --quantization=int8
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn


def refuse(message: str) -> NoReturn:
    print(f"{Path(sys.argv[0]).name}: error: {message}", file=sys.stderr)
    sys.exit(2)


try:
    import numpy
    import safetensors
    import sentencepiece
    from ctranslate2 import specs
except ImportError as error:
    refuse(f"{error}; run `pip install ctranslate2 numpy safetensors sentencepiece`")

Config = dict[str, Any]
FORMAT_VERSION = 1
LAYER_NORM_EPSILON = 1e-5
# The norms that CTranslate2 can compute.
IS_PRE_NORM = {"deepnorm": False, "post_ln": False, "post_ln_init": False, "pre_ln": True}


def read_config(folder: Path) -> Config:
    try:
        config: Config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        refuse(f"{error}; give --model a folder that `deeppipe export` wrote")
    if not isinstance(config, dict) or not {"format_version", "decoder_alpha"} <= config.keys():
        refuse(f"{folder} is not in export's default format; export again without --format")
    if config["format_version"] > FORMAT_VERSION:
        refuse(f"{folder} has a newer format; use the script of the deeppipe that wrote it")
    if config["norm"] not in IS_PRE_NORM:
        refuse(f"CTranslate2 lacks the norm {config['norm']}; export with --format=transformers")
    if config["decoder_layers"] == 0:
        refuse("CTranslate2 does not run a masked model; export with --format=transformers")
    if config.get("block") == "llama":
        refuse(
            "this script converts only the DeepNet block. Export a Pre-LN Llama with "
            "--format=transformers, and give that to CTranslate2's ct2-transformers-converter"
        )
    if not (folder / "spm.model").is_file():
        refuse(f"{folder} has no spm.model; train on a corpus from `deeppipe prepare`")
    return config


def vocabulary(folder: Path, config: Config) -> list[str]:
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spm.model"))
    pieces: list[str] = model.id_to_piece(list(range(model.get_piece_size())))
    added = {tag.get("tag_id"): f"<2{tag['name']}>" for tag in config["target_languages"]}
    added[config["eos_id"]] = "</s>"
    return pieces + [added.get(i, f"<unused{i}>") for i in range(len(pieces), config["vocab_size"])]


def positions(config: Config) -> Any:
    half = config["hidden"] // 2
    places = (
        numpy.arange(config.get("window") or max(1024, 2 * config.get("longest_side", 0) + 10)) + 2
    )
    angles = numpy.outer(places, numpy.exp(-numpy.arange(half) * numpy.log(10000) / (half - 1)))
    odd_column = numpy.zeros((len(places), config["hidden"] % 2))
    return numpy.hstack([numpy.sin(angles), numpy.cos(angles), odd_column]).astype(numpy.float32)


class StackFiller:
    """Fills in one stack's spec, and folds DeepNorm's alpha into plain Post-LN.

    Each norm's output is made alpha times as large, and the matrices that read it as much smaller.
    No norm comes before the first sublayer, so its branch is divided instead.
    """

    def __init__(self, weights: Any, config: Config, stack: str) -> None:
        self.weights, self.config, self.stack = weights, config, stack
        self.alpha: float = config[f"{stack}_alpha"]

    def read(self, name: str, factor: float = 1) -> Any:
        values = self.weights.get_tensor(f"{self.stack}.{name}")
        return (values.astype(numpy.float64) * factor).astype(numpy.float32)

    def linear(self, spec: Any, names: list[str], matrix: float = 1, bias: float = 1) -> None:
        spec.weight = numpy.concatenate([self.read(f"{name}.weight", matrix) for name in names])
        spec.bias = numpy.concatenate([self.read(f"{name}.bias", bias) for name in names])

    def norm(self, spec: Any, name: str, factor: float = 1) -> None:
        spec.gamma, spec.beta = (self.read(f"{name}.{key}", factor) for key in ("weight", "bias"))

    def layer(self, spec: Any, at: str, first: bool, last: bool) -> None:
        less = 1 / self.alpha
        inner, outer = (1, less) if first else (less, 1)
        own = spec.self_attention
        self.linear(own.linear[0], [f"{at}.self_attn.{x}_proj" for x in "qkv"], inner)
        self.linear(own.linear[1], [f"{at}.self_attn.out_proj"], outer, outer)
        self.norm(own.layer_norm, f"{at}.self_attn_layer_norm", self.alpha)
        if across := getattr(spec, "attention", None):
            self.linear(across.linear[0], [f"{at}.encoder_attn.q_proj"], less)
            self.linear(across.linear[1], [f"{at}.encoder_attn.{x}_proj" for x in "kv"])
            self.linear(across.linear[2], [f"{at}.encoder_attn.out_proj"])
            self.norm(across.layer_norm, f"{at}.encoder_attn_layer_norm", self.alpha)
        self.linear(spec.ffn.linear_0, [f"{at}.ffn.fc1"], less)
        self.linear(spec.ffn.linear_1, [f"{at}.ffn.fc2"])
        self.norm(spec.ffn.layer_norm, f"{at}.final_layer_norm", 1 if last else self.alpha)

    def fill(self, spec: Any) -> None:
        decodes = self.stack == "decoder"
        embeddings = spec.embeddings if decodes else spec.embeddings[0]
        embeddings.weight = self.read("embed_tokens.weight")
        spec.position_encodings.encodings = positions(self.config)
        for i, layer in enumerate(spec.layer):
            self.layer(layer, f"layers.{i}", first=i == 0, last=i + 1 == len(spec.layer))
        if IS_PRE_NORM[self.config["norm"]]:
            self.norm(spec.layer_norm, "layer_norm")
        if decodes:
            spec.projection.weight = self.read("output_projection.weight")


def optimize(spec: Any, stacks: list[Any], quantization: str | None) -> None:
    """Quantises, and stores equal tables once.

    The library looks for equal tensors among all pairs, which takes minutes at 1,000 layers. So it
    gets the model without its layers, and then their projections one at a time.
    """
    layers = [stack.layer for stack in stacks]
    for stack in stacks:
        stack.layer = []
    spec.optimize(quantization=quantization)
    for stack, own in zip(stacks, layers, strict=True):
        stack.layer = own
        for layer in own:
            across = layer.attention.linear if hasattr(layer, "attention") else []
            feed_forward = [layer.ffn.linear_0, layer.ffn.linear_1]
            for projection in [*layer.self_attention.linear, *across, *feed_forward]:
                projection.optimize(quantization=quantization)


def convert(folder: Path, quantization: str | None) -> Any:
    config = read_config(folder)
    pieces = vocabulary(folder, config)
    eos = pieces[config["eos_id"]]
    layers = config["encoder_layers"], config["decoder_layers"]
    kind = {
        "num_heads": config["heads"],
        "pre_norm": IS_PRE_NORM[config["norm"]],
        "activation": specs.Activation[config["activation"].upper()],
    }
    if translates := layers[0] > 0:
        spec = specs.TransformerSpec.from_config(layers, **kind)
        spec.register_source_vocabulary(pieces)
        spec.register_target_vocabulary(pieces)
        spec.config.decoder_start_token = eos
        spec.config.add_source_eos = True
    else:
        spec = specs.TransformerDecoderModelSpec.from_config(layers[1], **kind)
        spec.register_vocabulary(pieces)
    spec.config.bos_token = spec.config.eos_token = eos
    spec.config.unk_token = pieces[config["unk_id"]]
    spec.config.layer_norm_epsilon = LAYER_NORM_EPSILON
    stacks = ["encoder"] * translates + ["decoder"]
    try:
        with safetensors.safe_open(folder / "model.safetensors", "numpy") as weights:
            for stack in stacks:
                StackFiller(weights, config, stack).fill(getattr(spec, stack))
    except (OSError, safetensors.SafetensorError) as error:
        refuse(f"{folder / 'model.safetensors'}: {error}; export or copy it again")
    spec.validate()
    optimize(spec, [getattr(spec, stack) for stack in stacks], quantization)
    return spec


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", type=Path, required=True, help="the exported folder")
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--quantization", choices=["int8"], help="without it, weights stay in fp32")
    options = parser.parse_args()
    out = options.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        refuse(f"{options.out} is not empty; remove it, or choose another --out")
    spec = convert(options.model, options.quantization)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # The folder appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as temporary:
            draft = Path(temporary, "draft")
            draft.mkdir()
            spec.save(str(draft))
            shutil.copyfile(options.model / "spm.model", draft / "spm.model")
            os.rename(draft, out)
    except OSError as error:
        refuse(f"cannot write {options.out}: {error}")
    print(f"converted {options.model} to {options.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
