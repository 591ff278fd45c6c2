import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
ERRORS = {"StudioError", "BadInput", "ModelError", "DoesNotFit"}
NOT_IN_THE_PAGE = tuple(f"app/shardstudio/{name}" for name in ("cli", "settings", "routing"))
NAMES = ("torch", "diffusers", "klein", "fp8", "bfloat16", "float16")  # which are written small


def openings(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ERRORS and node.args:
            text = node.args[0]
            first = text.values[0] if isinstance(text, ast.JoinedStr) else text
            if isinstance(first, ast.Constant):
                yield first.value


def test_every_message_that_the_page_can_show_starts_as_a_sentence():
    sources = [path for name in ("app", "components") for path in (ROOT / name).rglob("*.py")]
    shown = (p for p in sources if not p.relative_to(ROOT).as_posix().startswith(NOT_IN_THE_PAGE))
    texts = [text for path in shown for text in openings(path)]
    assert len(texts) > 100
    assert [text for text in texts if text[0].islower() and not text.startswith(NAMES)] == []
