"""The demo's German and English words, with the forms that its grammar needs."""

from typing import NamedTuple


class Noun(NamedTuple):
    article: str  # Which shows the gender.
    singular: str
    plural: str
    english: str
    english_plural: str


class Verb(NamedTuple):
    singular: str
    infinitive: str  # Which is also the plural.
    participle: str
    english: str
    english_singular: str
    english_past: str


BEINGS = [
    Noun("der", "Mann", "Männer", "man", "men"),
    Noun("der", "Hund", "Hunde", "dog", "dogs"),
    Noun("der", "Lehrer", "Lehrer", "teacher", "teachers"),
    Noun("der", "Arzt", "Ärzte", "doctor", "doctors"),
    Noun("der", "Koch", "Köche", "cook", "cooks"),
    Noun("der", "König", "Könige", "king", "kings"),
    Noun("der", "Vogel", "Vögel", "bird", "birds"),
    Noun("der", "Fuchs", "Füchse", "fox", "foxes"),
    Noun("die", "Frau", "Frauen", "woman", "women"),
    Noun("die", "Katze", "Katzen", "cat", "cats"),
    Noun("die", "Sängerin", "Sängerinnen", "singer", "singers"),
    Noun("die", "Maus", "Mäuse", "mouse", "mice"),
    Noun("die", "Ziege", "Ziegen", "goat", "goats"),
    Noun("das", "Kind", "Kinder", "child", "children"),
    Noun("das", "Mädchen", "Mädchen", "girl", "girls"),
    Noun("das", "Pferd", "Pferde", "horse", "horses"),
]
THINGS = [
    Noun("der", "Ball", "Bälle", "ball", "balls"),
    Noun("der", "Apfel", "Äpfel", "apple", "apples"),
    Noun("der", "Hut", "Hüte", "hat", "hats"),
    Noun("der", "Stuhl", "Stühle", "chair", "chairs"),
    Noun("der", "Korb", "Körbe", "basket", "baskets"),
    Noun("der", "Schuh", "Schuhe", "shoe", "shoes"),
    Noun("die", "Blume", "Blumen", "flower", "flowers"),
    Noun("die", "Tasche", "Taschen", "bag", "bags"),
    Noun("die", "Lampe", "Lampen", "lamp", "lamps"),
    Noun("die", "Flasche", "Flaschen", "bottle", "bottles"),
    Noun("die", "Uhr", "Uhren", "clock", "clocks"),
    Noun("das", "Buch", "Bücher", "book", "books"),
    Noun("das", "Boot", "Boote", "boat", "boats"),
    Noun("das", "Hemd", "Hemden", "shirt", "shirts"),
    Noun("das", "Fahrrad", "Fahrräder", "bicycle", "bicycles"),
    Noun("das", "Ei", "Eier", "egg", "eggs"),
]
VERBS = [
    Verb("sieht", "sehen", "gesehen", "see", "sees", "saw"),
    Verb("findet", "finden", "gefunden", "find", "finds", "found"),
    Verb("trägt", "tragen", "getragen", "carry", "carries", "carried"),
    Verb("kauft", "kaufen", "gekauft", "buy", "buys", "bought"),
    Verb("verkauft", "verkaufen", "verkauft", "sell", "sells", "sold"),
    Verb("versteckt", "verstecken", "versteckt", "hide", "hides", "hid"),
    Verb("malt", "malen", "gemalt", "paint", "paints", "painted"),
    Verb("wäscht", "waschen", "gewaschen", "wash", "washes", "washed"),
    Verb("verliert", "verlieren", "verloren", "lose", "loses", "lost"),
    Verb("stiehlt", "stehlen", "gestohlen", "steal", "steals", "stole"),
]
# A German adjective is given without its ending.
QUALITIES = {
    "alt": "old",
    "jung": "young",
    "müd": "tired",
    "klug": "clever",
    "hungrig": "hungry",
    "traurig": "sad",
}
LOOKS = {
    "rot": "red",
    "blau": "blue",
    "grün": "green",
    "gelb": "yellow",
    "klein": "small",
    "groß": "big",
}
NUMBERS = {"zwei": "two", "drei": "three", "vier": "four", "fünf": "five", "zehn": "ten"}
PLACES = {
    "im Garten": "in the garden",
    "im Wald": "in the forest",
    "in der Küche": "in the kitchen",
    "in der Stadt": "in the city",
    "am Fluss": "by the river",
    "am Bahnhof": "at the station",
    "auf dem Markt": "at the market",
    "auf der Brücke": "on the bridge",
}
PAST_TIMES = {"gestern": "yesterday", "letzte Woche": "last week", "am Montag": "on Monday"}
