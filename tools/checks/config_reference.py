"""Writes docs/config.md from the fields, rules and comments of proto/config.proto."""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/config.md"
SCHEMA = (ROOT / "proto/config.proto").read_text(encoding="utf-8")
INTRODUCTION = """\
<!-- Generated from proto/config.proto by tools/checks/config_reference.py. -->
# Config reference

A config is a file in protobuf text format. `key=value` arguments override it, and every key is
optional. As an argument, a string needs no quotes, and a list is written with commas.

```sh
echo 'model { encoder_layers: 50 decoder_layers: 50 norm: "deepnorm" }' > deep.txtpb
deeppipe train --config=deep.txtpb --data=DATA --out=RUN train.steps=5000 optimizer.schedule=cosine
```
"""
COMMENT = r"(?P<comment>(?:^ *//.*\n)*)"
MESSAGE = re.compile(COMMENT + r"^message (?P<name>\w+) \{\n(?P<body>(?s:.*?))^\}", re.MULTILINE)
FIELD = re.compile(
    COMMENT + r"^ +(?:(?P<label>optional|repeated) )?(?P<type>\w+) (?P<name>\w+) = \d+"
    r"(?P<options>[^;]*);",
    re.MULTILINE,
)
BOUNDS = {"min": "≥", "above": ">", "max": "≤", "below": "<"}
KINDS = {"bool": "`true`, `false`", "string": "text", "double": "number", "float": "number"}


def prose(comment: str) -> str:
    return " ".join(line.strip().removeprefix("//").strip() for line in comment.splitlines())


def words_of(enum: str) -> list[str]:
    """The words of an enum of the schema, given as "Message.Enum"."""
    message, name = enum.split(".")
    body = SCHEMA.partition(f"message {message} {{")[2].partition(f"enum {name} {{")[2]
    entries = re.findall(r'(\w+) = \d+(?: \[\(word\) = "(\w+)"\])?;', body.partition("}")[0])
    return [word or value.lower() for value, word in entries]


def values(field: re.Match[str]) -> str:
    if enum := re.search(r'one_of: "(.*?)"', field["options"]):
        return ", ".join(f"`{word}`" for word in words_of(enum[1]))
    bounds = [f"{BOUNDS[k]} {v}" for k, v in re.findall(r"(\w+): ([-+.e\d]+)", field["options"])]
    kind = KINDS.get(field["type"], "integer")
    return ", ".join([f"list of {kind}s" if field["label"] == "repeated" else kind, *bounds])


def row(prefix: str, field: re.Match[str]) -> str:
    default = re.search(r'default = "?([^",\]]*)', field["options"])
    meaning = prose(field["comment"]).replace("|", r"\|")
    # Such a key behaves differently once it is set, even to the schema's default.
    follows_others = "If it is unset" in meaning
    shown = f"`{default[1]}`" if default and default[1] and not follows_others else "unset"
    return f"| `{prefix}{field['name']}` | {shown} | {values(field)} | {meaning} |\n"


def tables(messages: dict[str, re.Match[str]], name: str, prefix: str) -> str:
    """The table of one message's own keys, and then those of its sections."""
    fields = list(FIELD.finditer(messages[name]["body"]))
    note = prose(messages[name]["comment"])
    text = f"\n## {prefix.rstrip('.')}\n" if prefix else ""
    text += f"\n{note}\n" if note else ""
    text += "\n| Key | Default | Values | Meaning |\n|---|---|---|---|\n"
    text += "".join(row(prefix, field) for field in fields if field["type"] not in messages)
    sections = (field for field in fields if field["type"] in messages)
    return text + "".join(tables(messages, f["type"], f"{prefix}{f['name']}.") for f in sections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if the page is stale")
    page = INTRODUCTION + tables({m["name"]: m for m in MESSAGE.finditer(SCHEMA)}, "Config", "")
    if not parser.parse_args().check:
        PAGE.write_text(page, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page:
        sys.exit("docs/config.md is stale; run python3 tools/checks/config_reference.py")


if __name__ == "__main__":
    main()
