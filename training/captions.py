"""The words that the demo models know, and the captions made of them."""

from dataclasses import dataclass
from random import Random
from string import ascii_lowercase

Rgb = tuple[int, int, int]

COLOURS: dict[str, Rgb] = {
    "red": (220, 40, 40),
    "orange": (245, 140, 30),
    "yellow": (245, 220, 50),
    "green": (45, 165, 70),
    "cyan": (60, 205, 220),
    "blue": (40, 85, 220),
    "purple": (140, 55, 180),
    "pink": (245, 140, 190),
    "white": (240, 240, 240),
    "black": (22, 22, 26),
}
SHAPES = ("circle", "square", "triangle", "diamond", "star")
# These carry no meaning, but as whole tokens they leave room for the words that do.
FILLERS = ("the", "of", "with", "and", "in", "photo", "picture", "big", "small", "bright", "paint")
WORDS = (
    *COLOURS,
    *SHAPES,
    *(f"{shape}s" for shape in SHAPES),
    *("a", "an", "on", "background", "shape", "shapes"),
    *FILLERS,
)


@dataclass(frozen=True)
class Meaning:
    """What a caption asks for. `None` leaves the choice to the model."""

    colour: str | None
    shape: str | None
    background: str | None


def plain_caption(colour: str, shape: str, background: str) -> str:
    return f"{_article(colour)} {colour} {shape} on {_article(background)} {background} background"


def varied_caption(meaning: Meaning, rng: Random) -> str:
    """One of many ways to say `meaning`, with the stray words that people add."""
    noun = meaning.shape or rng.choice(["", "", "shape", "shapes", _stray_word(rng)])
    if meaning.shape and rng.random() < 0.2:
        noun += "s"
    subject = [rng.choice(["", "a", "a", "an", "the"]), meaning.colour or "", noun]
    if meaning.colour and noun and rng.random() < 0.1:
        subject = [subject[0], noun, rng.choice(["in", ","]), meaning.colour]
    words = subject
    if meaning.background:
        setting = [rng.choice(["", "a", "a", "an", "the"]), meaning.background]
        words = rng.choices(
            [
                [*subject, "on", *setting, "background"],
                [*subject, "on", *setting],
                [*subject, rng.choice([",", "with", "and"]), *setting, "background"],
                [*setting, "background", rng.choice([",", "with"]), *subject],
            ],
            weights=[4, 3, 1, 1],
        )[0]
    if rng.random() < 0.15:
        words = ["a", rng.choice(["photo", "picture"]), "of", *words]
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2])):
        words.insert(rng.randint(0, len(words)), _stray_word(rng))
    text = " ".join(filter(None, words)).replace(" ,", ",") + rng.choice(["", "", "", "."])
    return text.capitalize() if rng.random() < 0.2 else text


def varied_instruction(subject: str, colour: str, rng: Random) -> str:
    """One of many ways to ask that `subject` (a shape, "shapes" or "background") be `colour`."""
    noun = f"{rng.choice(['the ', 'the ', 'the ', ''])}{subject}"
    if subject == "shapes":
        noun = rng.choice([noun, noun, "it", "it", "them", "the shape", "all the shapes"])
    verb = rng.choice(["paint", "turn", "colour", "color", "recolour", _stray_word(rng)])
    text = rng.choices(
        [
            f"make {noun} {colour}",
            f"{verb} {noun} {colour}",
            f"{rng.choice(['change', 'set', verb])} {noun} {rng.choice(['to', 'in'])} {colour}",
            f"{noun} {rng.choice(['should be', 'is'])} {colour}",
            f"{rng.choice(['', _article(colour)])} {colour} {subject}".strip(),
        ],
        weights=[8, 3, 3, 1, 1],
    )[0]
    text = rng.choices(["", "please "], weights=[12, 1])[0] + text + rng.choice(["", "", "", "."])
    return text.capitalize() if rng.random() < 0.2 else text


def _stray_word(rng: Random) -> str:
    if rng.random() < 0.4:
        return rng.choice(FILLERS)
    return "".join(rng.choices(ascii_lowercase, k=rng.randint(3, 7)))


def _article(word: str) -> str:
    return "an" if word[0] in "aeiou" else "a"
