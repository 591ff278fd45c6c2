import pytest

from shardstudio.errors import BadInput
from shardstudio.requests.prompts.prompt_lists import read_prompts, split_prompts
from shardstudio.settings import ASSETS

PICTURE = ASSETS / "examples/shapes.png"
PROMPTS = ("a café, at night", "“quoted” #1")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n \t\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_list_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "list.txt").write_bytes((newline.join(PROMPTS) + f" {newline}").encode(encoding))
    notices = []
    assert read_prompts(tmp_path / "list.txt", notices.append) == PROMPTS
    assert len(notices) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("encoding", "prompts"),
    [
        ("cp1250", ("żółty kot śpi na słońcu", "czerwona łódź na jeziorze", "zażółć gęślą jaźń")),
        ("cp1250", ("żółty kot na łące", "stary młyn o świcie")),
        ("cp1251", ("рыжий кот",)),
        ("cp1252", ("un café à Paris",)),
        ("cp1252", ("un niño pequeño en la montaña", "un camión viejo al atardecer")),
        ("cp932", ("窓辺で眠る猫", "夕暮れの古い家と川")),
    ],
)
def test_a_code_page_is_read_and_named(tmp_path, encoding, prompts):
    (tmp_path / "list.txt").write_bytes("\r\n".join(prompts).encode(encoding))
    notices = []
    assert read_prompts(tmp_path / "list.txt", notices.append) == prompts
    assert read_prompts(tmp_path / "list.txt") == prompts
    [notice] = notices
    assert f"list.txt was read as {encoding}" in notice
    assert prompts[0] in notice


@pytest.mark.parametrize(
    "text",
    ["żółty", "żółty\n", "żółty\r\n", "żółty kot\n", "a café", "a cat\nżółty kot śpi na słońcu"],
)
def test_a_list_too_short_to_tell_is_never_read_in_silence(tmp_path, text):
    (tmp_path / "list.txt").write_bytes(text.encode("cp1250"))
    notices = []
    prompt = read_prompts(tmp_path / "list.txt", notices.append)[-1]
    assert [prompt in notice and "UTF-8" in notice for notice in notices] == [True]


@pytest.mark.parametrize(
    "text",
    [
        "żółty",
        "猫",
        "🐱✨🔥",
        "a→b ½ №5 ™",
        "a cat 🐱, ((best)), <lora:x:1>",
        "1girl, 和服, masterpiece",
        "coding: latin-1 on a café's wall",
        "+/v8 engine",  # begins with the mark of UTF-7
    ],
)
def test_utf_8_is_read_as_it_is(tmp_path, text):
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert read_prompts(tmp_path / "list.txt", pytest.fail) == (text,)


def test_text_pasted_from_a_page_has_plain_spaces():
    assert split_prompts("\ufeffa\xa0cat\u200b\n\xa0\n") == ("a cat",)


@pytest.mark.parametrize(
    "content",
    [b"", b" \n", b"PK\x03\x04", b"{\\rtf1 a cat}", b"a cat\n" * 2**18, PICTURE.read_bytes()],
    ids=lambda content: repr(content[:8]),
)
def test_what_is_no_list_is_refused(tmp_path, content):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(BadInput, match=r"empty|not a plain text file"):
        read_prompts(tmp_path / "list.txt")
