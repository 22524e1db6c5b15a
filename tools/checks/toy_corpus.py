"""German-English pairs from a small grammar, for when no real text is at hand."""

import random
from collections.abc import Sequence
from pathlib import Path

SUBJECTS = [
    ("der Hund", "the dog"),
    ("ein Kind", "a child"),
    ("die Lehrerin", "the teacher"),
    ("mein Bruder", "my brother"),
    ("unser Nachbar", "our neighbour"),
    ("eine alte Frau", "an old woman"),
]
VERBS = [
    ("sieht", "sees"),
    ("sucht", "looks for"),
    ("findet", "finds"),
    ("trägt", "carries"),
    ("versteckt", "hides"),
]
OBJECTS = [
    ("den roten Ball", "the red ball"),
    ("einen Apfel", "an apple"),
    ("das Buch", "the book"),
    ("zwei Schlüssel", "two keys"),
    ("die Zeitung", "the newspaper"),
]
PLACES = [("im Garten", "in the garden"), ("am Fluss", "by the river"), ("zu Hause", "at home")]
JOINS = [("und", "and"), ("aber", "but"), ("denn", "because")]


def toy_pairs(count: int, draw: random.Random) -> list[tuple[str, str]]:
    def clause() -> list[tuple[str, str]]:
        return [
            draw.choice(part) for part in (SUBJECTS, VERBS, OBJECTS, PLACES)[: draw.randint(3, 4)]
        ]

    pairs = []
    for _ in range(count):
        parts = clause() if draw.random() < 0.7 else [*clause(), draw.choice(JOINS), *clause()]
        pairs.append((" ".join(de for de, _ in parts) + ".", " ".join(en for _, en in parts) + "."))
    return pairs


def write_pairs(pairs: Sequence[tuple[str, str]], prefix: Path) -> None:
    """Writes PREFIX.de and PREFIX.en."""
    for side, language in enumerate(("de", "en")):
        text = "".join(pair[side] + "\n" for pair in pairs)
        Path(f"{prefix}.{language}").write_text(text, encoding="utf-8")
