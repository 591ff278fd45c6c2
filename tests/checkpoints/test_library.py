"""The folders of ``--models-dir``."""

import os
import shutil

import pytest

from shardstudio.checkpoints import library as library_module
from shardstudio.checkpoints.files import scanning
from shardstudio.checkpoints.library import Library
from shardstudio.cli.main import _joined, parser
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.settings import Settings, cache_dir
from shardstudio.settings.sources import load
from tests.checkpoints import hollow

LORA = {"lora_unet_single_blocks_30_linear2.lora_down.weight": (1, 20)}
LORA |= {"lora_unet_single_blocks_30_linear2.lora_up.weight": (4, 1)}


def names(library, kind="lora"):
    return [choice.name for choice in library.own if kind in choice.kinds]


def test_the_flag_repeats_on_either_side_of_the_command(tmp_path):
    folders = [tmp_path / name for name in ("a", f"b{os.pathsep}c", "d")]
    for folder in folders:
        folder.mkdir()
    one, two, three = (["--models-dir", str(folder)] for folder in folders)
    flags = parser().parse_args([*one, "plan", "flux", *two, *three, *one])
    assert load(_joined(vars(flags)), {}).models_dir == tuple(folders)
    variable = {"SHARD_MODELS_DIR": f"{folders[0]}{os.pathsep}{folders[2]}"}
    assert load({}, variable).models_dir == (folders[0], folders[2])
    assert load({}, {"SHARD_MODELS_DIR": str(folders[1])}).models_dir == (folders[1],)
    (file := tmp_path / "c.toml").write_text("models_dir = ['a', 'd']")
    assert load({"config": str(file)}, {}).models_dir == (folders[0], folders[2])


@pytest.mark.links
def test_two_folders_keep_their_files_apart_and_links_are_followed(tmp_path):
    first = hollow.write(tmp_path / "comfy/loras/x.safetensors", LORA)
    second = hollow.write(tmp_path / "forge/loras/x.safetensors", LORA)
    hollow.write(tmp_path / "disk/a/b/c/d/y.sft", LORA)
    (tmp_path / "comfy/more").symlink_to(tmp_path / "disk")
    (tmp_path / "comfy/loras/loop").symlink_to(tmp_path / "comfy")
    library = Library(Settings(models_dir=[tmp_path / "comfy", tmp_path / "forge"]))
    listed = ["loras/x.safetensors", "more/a/b/c/d/y.sft", "forge/loras/x.safetensors"]
    assert names(library) == listed
    assert [library.reference(name) for name in listed[::2]] == [str(first), str(second)]
    assert library.named(r"forge\loras\X", ["lora"], owner=True).choice.name == listed[2]


@pytest.mark.parametrize(
    ("name", "family", "meant", "is_guess"),
    [
        ("style", "flux", "a/style.sft", False),
        ("style", "sdxl", "xl/style.sft", False),
        ("xl/style", "flux", "xl/style.sft", False),
        ("other/style", "flux", "a/style.sft", True),
        ("twin", "flux", "a/twin.sft", True),
        ("b/twin", "flux", "b/twin.sft", False),
        ("trained as", "flux", "a/style.sft", False),
    ],
)
def test_a_name_means_the_file_that_suits_it_best(tmp_path, name, family, meant, is_guess):
    hollow.write(tmp_path / "a/style.sft", LORA, ss_output_name="trained as")
    sdxl = {key.replace("single_blocks", "input_blocks"): shape for key, shape in LORA.items()}
    hollow.write(tmp_path / "xl/style.sft", sdxl)
    for folder in "ab":
        hollow.write(tmp_path / folder / "twin.sft", LORA)
    found = Library(Settings(models_dir=tmp_path)).named(name, ["lora"], family, owner=False)
    assert (found.choice.name, found.is_guess) == (meant, is_guess)


def test_only_the_owner_hears_why_a_named_file_cannot_be_used(tmp_path):
    hollow.write(tmp_path / "sd15.safetensors", {"input_blocks.0.0.weight": (1,)})
    library = Library(Settings(models_dir=tmp_path))
    assert "Stable Diffusion 1.5" in library.named("sd15", ["sdxl"], owner=True).refusal
    assert library.named("sd15", ["sdxl"], owner=False) == library_module.Lookup(None)


@pytest.mark.posix
def test_a_name_that_is_not_utf_8_is_listed_as_text(tmp_path):
    hollow.write(tmp_path / os.fsdecode(b"caf\xe9.sft"), LORA)
    reason = "caf\ufffd.sft has a name that is not UTF-8. Rename it."
    assert Library(Settings(models_dir=tmp_path)).unusable == {"caf\ufffd.sft": reason}


def test_an_offer_may_be_the_end_of_a_name_or_a_path(tmp_path):
    *_, path = (hollow.write(tmp_path / f"loras/{name}.sft", LORA) for name in "abc")
    library = Library(Settings(models_dir=tmp_path, offer=("a.sft", str(path))))
    offered = [choice.name for choice in library.of_kind("lora", owner=False)]
    assert offered == ["loras/a.sft", "loras/c.sft"]


@pytest.mark.links
def test_what_cannot_be_used_is_listed_with_its_reason(tmp_path, cli):
    hollow.write(tmp_path / "sd15.safetensors", {"input_blocks.0.0.weight": (1,)})
    hollow.write(tmp_path / "other.safetensors", {"a": (1,)})
    (tmp_path / "old.ckpt").write_bytes(b"x")
    (tmp_path / "half.safetensors").write_bytes(b"x")
    (tmp_path / "notes.txt").write_text("x")
    (tmp_path / "gone.sft").symlink_to(tmp_path / "nowhere")
    reasons = {
        "gone.sft": "a link to a file that is not there",
        "half.safetensors": "incomplete or damaged",
        "old.ckpt": "can run code",
        "other.safetensors": "no model of FLUX.1, SDXL,",
        "sd15.safetensors": "Stable Diffusion 1.5",
    }
    unusable = Library(Settings(models_dir=tmp_path)).unusable
    assert {name: reasons[name] in text for name, text in unusable.items()} == dict.fromkeys(
        reasons, True
    )
    for name in ("sd15.safetensors", "gone.sft"):
        flags = "--assume-gpus", "3090", "--models-dir", tmp_path, "--model", name
        code, _, errors = cli("plan", "inpaint", *flags)
        assert (code, reasons[name] in errors) == (2, True)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--model", "sd15.safetensors"), "Stable Diffusion 1.5"),
        (("--model", "old.ckpt"), "can run code"),
        (("--model", "style.sft"), "is a LoRA, not"),
        (("--prompt", "a cat <lora:old:1>"), "can run code"),
        (("--prompt", "a cat <lora:sd15:1>"), "Stable Diffusion 1.5"),
    ],
)
def test_a_file_that_does_not_serve_is_refused_truly_by_its_bare_name(tmp_path, cli, flags, reason):
    hollow.write(tmp_path / "some/sd15.safetensors", {"input_blocks.0.0.weight": (1,)})
    hollow.write(tmp_path / "some/style.sft", LORA)
    (tmp_path / "some/old.ckpt").write_bytes(b"x")
    code, _, errors = cli("plan", "flux", "--assume-gpus", "3090", "--models-dir", tmp_path, *flags)
    assert (code, reason in errors) == (2, True)


def test_a_header_is_read_once_until_its_file_changes(tmp_path, monkeypatch):
    read, identify = [], scanning.identify_file
    monkeypatch.setattr(scanning, "identify_file", lambda p: read.append(p.name) or identify(p))
    monkeypatch.setattr(library_module, "_READ_AT_ONCE", 2)
    for name in "abcde":
        hollow.write(tmp_path / f"{name}.sft", LORA)
    settings = Settings(models_dir=tmp_path)
    library = Library(settings)
    assert (len(read), library.unread_count) == (2, 3)
    resolver = Resolver(settings)
    assert resolver.reference("a.sft", "lora", owner=False) == str(tmp_path / "a.sft")
    library.read_all()
    read.clear()
    assert (len(names(Library(settings))), read) == (5, [])
    hollow.write(tmp_path / "b.sft", hollow.original("clip-l"))
    (tmp_path / "c.sft").unlink()
    library.scan()
    assert (read, names(library), names(library, "text_encoder")) == (
        ["b.sft"],
        ["a.sft", "d.sft", "e.sft"],
        ["b.sft"],
    )
    (cache_dir() / "models.json").write_text("{")
    assert (
        len(names(Library(Settings(models_dir=tmp_path, offer=("a.sft", "d.sft", "e.sft"))))) == 3
    )


def test_a_file_goes_by_its_bare_name_but_a_visitor_stays_within_the_offer(models, tmp_path):
    (tmp_path / "loras").mkdir()
    for number in "12":
        shutil.copy(models / f"flux-lora-{number}.safetensors", tmp_path / f"loras/{number}.sft")
    resolver = Resolver(Settings(models_dir=tmp_path, offer=("loras/1.sft",)))
    assert resolver.reference("2.sft", "lora", owner=True) == str(tmp_path / "loras/2.sft")
    assert resolver.reference("1.sft", "lora", owner=False) == str(tmp_path / "loras/1.sft")
    with pytest.raises(BadInput, match="not offered"):
        resolver.reference("2.sft", "lora", owner=False)


@pytest.mark.parametrize("name", ["sub/ink", "loras/sub/ink", "sub\\ink.sft", "Ink.sft", "INK"])
def test_a_lora_goes_by_any_end_of_its_name(tmp_path, name):
    (tmp_path / "loras/sub").mkdir(parents=True)
    hollow.write(file := tmp_path / "loras/sub/ink.sft", LORA)
    resolver = Resolver(Settings(models_dir=tmp_path))
    assert resolver.reference(name, "lora", owner=True) == str(file)
    for other in ("someone/ink", "ink.gguf", "nk"):
        assert resolver.reference(other, "lora", owner=True) == other


def test_a_name_is_looked_up_among_the_files_that_are_there_now(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    hollow.write(first := tmp_path / "a/ink.sft", LORA)
    resolver = Resolver(Settings(models_dir=tmp_path))
    assert resolver.unusable_tags("<lora:ink>", None, owner=True) == []
    hollow.write(second := tmp_path / "b/ink.sft", LORA)
    assert resolver.unusable_tags("<lora:ink>", None, owner=True) == ["ink"]
    first.unlink()
    assert resolver.reference("ink", "lora", owner=True) == str(second)
    hollow.write(first, LORA)
    with pytest.raises(BadInput, match=r"any of a/ink.sft, b/ink.sft"):
        resolver.reference("ink", "lora", owner=True)
