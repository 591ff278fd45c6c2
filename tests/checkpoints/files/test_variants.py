"""Where shapes cannot tell what a file is, the assumption is shown, and corrected once."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from shardstudio.checkpoints import Selection, describe
from shardstudio.checkpoints.resolve import assumption_of
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput, ModelError
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.requests.tasks import EditRequest
from shardstudio.settings import Settings, default_config_file
from tests import jobs, tiny
from tests.checkpoints import hollow
from tests.checkpoints.originals import original_klein, save

EDIT = ("flux2", "flux-kontext")


def written(folder, name, architecture="klein-9b"):
    return str(hollow.write(folder / f"{name}.sft", hollow.original(architecture)))


@pytest.mark.parametrize(
    ("architecture", "name", "kinds", "variant", "ground"),
    [
        ("flux-dev", "flux1-dev-kontext_fp8_scaled", ("flux",), "kontext", "by its name"),
        ("flux-dev", "flux1-dev-Q8_0", EDIT, "dev", "by its name"),
        ("flux-dev", "mine", ("flux",), "dev", "neither"),
        ("flux-dev", "mine", EDIT, "kontext", "neither"),
        ("klein-9b", "flux-2-klein-9b-kv-fp8", EDIT, "kv", "by its name"),
        ("klein-9b", "klein9BKV", EDIT, "kv", "by its name"),
        ("klein-9b", "flux2klein9bkvfp8", EDIT, "kv", "by its name"),
        ("klein-9b", "kleinMixKv_v1", EDIT, "kv", "by its name"),
        ("klein-9b", "klein-cyberpunkV2", EDIT, "distilled", "neither"),
        ("klein-9b", "darkv10", EDIT, "distilled", "neither"),
        ("klein-9b", "klein-undistilled", EDIT, "base", "by its name"),
        ("klein-9b", "flux2-klein-non-distilled", EDIT, "base", "by its name"),
        ("klein-9b", "kleinBaseFp8", EDIT, "base", "by its name"),
        ("klein-9b", "klein9bbasefp8", EDIT, "base", "by its name"),
        ("klein-9b", "klein-rebase-v2", EDIT, "distilled", "neither"),
        ("klein-9b", "KLEIN-BASED", EDIT, "distilled", "neither"),
        ("klein-9b", "klein-arcade-distilled", EDIT, "distilled", "by its name"),
        ("klein-9b", "klein_distilled_from_base", EDIT, "distilled", "by its name"),
        ("klein-9b", "klein-9b-kvfp8", EDIT, "kv", "by its name"),
        ("klein-9b", "klein-9b-kv/transformer/diffusion_pytorch_model", EDIT, "kv", "folder's"),
        ("klein-9b", "kv/mine", EDIT, "distilled", "neither"),
        ("klein-9b", "klein-fused-qkv", EDIT, "distilled", "neither"),
    ],
)
def test_what_is_assumed(tmp_path, architecture, name, kinds, variant, ground):
    assumed = assumption_of(Selection(written(tmp_path, name, architecture), kinds=kinds))
    assert (assumed.taken.name, ground in assumed.ground) == (variant, True)


def test_a_model_whose_files_tell_has_no_variant(tmp_path):
    for model in ("flux-dev", written(tmp_path, "x", "flux-schnell")):
        assert assumption_of(Selection(model)) is None
        with pytest.raises(ModelError, match="Leave the variant out"):
            describe(Selection(model, variant="dev"))


@pytest.mark.parametrize(
    ("architecture", "name", "words", "variant"),
    [
        ("klein-9b", "klein-9b-kv", "klein KV, by its name. That variant attends", "base"),
        ("flux-dev", "flux1-dev", "FLUX.1 dev, by its name. That model cannot do", "kontext"),
    ],
)
def test_a_file_is_refused_until_it_is_corrected(cli, tmp_path, architecture, name, words, variant):
    plan = "plan", "edit", "--assume-gpus", "a100", "--model", written(tmp_path, name, architecture)
    code, _, errors = cli(*plan)
    assert (code, words in errors, f"--variant {variant}" in errors) == (2, True, True)
    code, _, errors = cli(*plan, "--variant", "other")
    assert (code, "cannot be that variant" in errors) == (2, True)
    for flags in (("--variant", variant.title()), ()):
        code, _, errors = cli(*plan, *flags)
        assert (code, errors.splitlines()[0].endswith("as it was set.")) == (0, True)


@pytest.mark.links
def test_a_correction_holds_for_that_file_alone(tmp_path):
    def taken(file):
        return assumption_of(Selection(str(file))).taken.name

    one, other = (Path(written(tmp_path, name)) for name in "ab")
    assumption_of(Selection(str(one))).correct("base")
    (link := tmp_path / "link.sft").symlink_to(one)
    assert [taken(one), taken(link), taken(other)] == ["base", "base", "distilled"]
    other.unlink()
    moved = one.rename(tmp_path / "c.sft")
    assert taken(moved) == "base"
    with moved.open("r+b") as file:  # other weights of the same size
        file.seek(moved.stat().st_size // 2)
        file.write(b"new")
    assert taken(moved) == "distilled"


def test_version_1_of_the_stored_corrections_is_read(tmp_path):
    """The sample stays as it is. Its file has been moved since."""
    place, file = default_config_file().with_name("variants.json"), tmp_path / "x.sft"
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).parents[2] / "stored/variants-1.json", place)
    hollow.write(file, {"double_stream_modulation_img.lin.weight": (6, 1), "txt_in.weight": (1, 3)})
    assert assumption_of(Selection(str(file))).taken.name == "base"
    place.write_text(json.dumps({"version": 2}))
    with pytest.raises(BadInput, match="from a newer release"):
        assumption_of(Selection(str(file)))


def test_an_accepted_request_keeps_its_variant(tmp_path):
    file, resolver = written(tmp_path, "x"), Resolver(Settings(), virtual=True)
    accepted = resolver.choose(EditRequest(model=file), owner=True).request
    assumption_of(Selection(file)).correct("base")
    assert resolver.choose(accepted, owner=True).stack.options["is_distilled"]
    assert not resolver.choose(EditRequest(model=file), owner=True).stack.options["is_distilled"]


def test_generate_says_it_first_and_draws_as_corrected(cli, models, tmp_path):
    file = save(original_klein(tiny.klein().transformer.state_dict()), tmp_path / "k.safetensors")
    flags = "generate", "flux", "--virtual-gpus", 1, "--out", tmp_path, "--prompt", "a cat"
    flags += "--size", "32x32", "--steps", 2, "--guidance", 4, "--seed", 0
    code, output, errors = cli(
        *flags, "--model", file, "--base", models / "klein", "--variant", "base"
    )
    assert errors.splitlines()[0] == "note: k.safetensors is taken as klein base, as it was set."
    assert (code, read_record(Path(output.strip()))["model_variant"]) == (0, "base")
    options = {"width": 32, "height": 32, "num_inference_steps": 2, "guidance_scale": 4}
    options |= {"max_sequence_length": 16, "prompt": "a cat"}
    differences = [
        jobs.difference(
            jobs.pixels(Path(output.strip())),
            jobs.pixels(pipe(**options, generator=torch.Generator().manual_seed(0)).images[0]),
        )
        for pipe in (tiny.klein(distilled=False), tiny.klein())
    ]
    assert differences[0] <= 1 < differences[1]
