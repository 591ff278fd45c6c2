"""The download path, against a mock Hub whose small models have the real ones' traits."""

from pathlib import Path

import pytest
from huggingface_hub import constants

from shardstudio.checkpoints import Selection, resolve
from shardstudio.checkpoints.catalog import CATALOG
from shardstudio.errors import ModelError, StudioError
from tests import jobs, tiny
from tests.mock_hub import TOKEN, forget_answers

FLUX, NET = CATALOG["flux-dev"].repo, CATALOG["union-pro-2"].repo
VAE_FILE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture
def generate(cli, hub, models, tmp_path):
    """`generate flux` with its default models, which the mock Hub serves in small."""
    hub.add(FLUX, models / "flux").update(
        {"flux1-dev.safetensors": b"x" * 99, "ae.safetensors": b"x", "README.md": b"x"}
    )
    hub.add(NET, models / "plain")
    tiny.picture(seed=1).save(tmp_path / "control.png")

    def run():
        return cli(
            *(
                "generate",
                "flux",
                "--virtual-gpus",
                "2",
                "--image",
                tmp_path / "control.png",
                "--preprocess",
                "none",
            ),
            *(
                "--prompt",
                "a cat",
                "--size",
                "32x32",
                "--steps",
                2,
                "--seed",
                0,
                "--out",
                tmp_path / "out",
            ),
            *("--control-scale", 0.8, "--control-end", 1),
        )

    return run


def assert_right(result):
    code, out, errors = result
    assert code == 0, errors
    assert jobs.difference(jobs.pixels(out.strip()), jobs.usual()) <= 1


def test_only_needed_files_come_once_and_then_work_offline(generate, hub):
    assert_right(result := generate())
    assert "Downloading: 0 kB of" in result[2]
    assert sum("transformer/diffusion_pytorch_model-0" in file for file in hub.downloads) > 2
    assert not any(
        file.endswith(("flux1-dev.safetensors", "/ae.safetensors", ".md")) for file in hub.downloads
    )
    assert len(hub.downloads) == len(set(hub.downloads))
    hub.down = True
    forget_answers()
    assert_right(generate())


def test_a_gated_model_says_what_to_do_and_works_with_a_token(generate, hub):
    hub.gated.add(FLUX)
    code, _, errors = generate()
    assert code == 2
    assert f"Accept its licence at https://huggingface.co/{FLUX}" in errors
    Path(constants.HF_TOKEN_PATH).parent.mkdir(exist_ok=True)
    Path(constants.HF_TOKEN_PATH).write_text(TOKEN)
    assert_right(generate())


def test_an_interrupted_transfer_is_retried(generate, hub):
    hub.cut_once.add(VAE_FILE)
    assert_right(generate())
    assert hub.downloads.count(f"{FLUX}/{VAE_FILE}") == 2


def test_a_failed_download_keeps_what_arrived(generate, hub):
    hub.refused.add(VAE_FILE)
    code, _, errors = generate()
    assert (code, "could not be downloaded (HTTP 400)" in errors) == (1, True)
    hub.down = True
    forget_answers()
    assert "is incomplete" in generate()[2]
    hub.down, hub.refused = False, set()
    assert_right(generate())
    assert len(hub.downloads) == len(set(hub.downloads))


def test_a_plan_that_cannot_fit_downloads_no_weights(generate, hub, monkeypatch):
    monkeypatch.setenv("SHARD_CAP", "0=1KiB,1=1KiB")
    code, _, errors = generate()
    assert (code, "does not fit" in errors) == (2, True)
    assert hub.downloads
    assert not any(file.endswith(".safetensors") for file in hub.downloads)


def with_variants(files, keep_plain):
    for name in [name for name in files if name.endswith(".safetensors")]:
        files[name.replace(".safetensors", ".fp16.safetensors")] = (
            files[name] if keep_plain else files.pop(name)
        )


@pytest.mark.parametrize(
    ("prefer_half", "keep_plain", "half"),
    [(True, True, True), (False, True, False), (False, False, True)],
)
def test_fp16_variants_are_detected(hub, models, prefer_half, keep_plain, half):
    with_variants(hub.add("someone/sdxl", models / "inpaint"), keep_plain)
    stack = resolve(Selection("someone/sdxl"), prefer_half=prefer_half)
    assert [".fp16." in file for part in stack.networks.values() for file in part.files] == [
        half
    ] * 4


def test_realvis_takes_the_fixed_vae_instead_of_its_own(engines, hub, models):
    with_variants(hub.add(CATALOG["realvisxl-inpaint"].repo, models / "inpaint"), keep_plain=False)
    hub.add(CATALOG["sdxl-vae-fp16-fix"].repo, models / "vae")["sdxl_vae.safetensors"] = b"x"
    pipe = tiny.inpaint()
    pipe.vae = tiny.vae(seed=30)
    made = jobs.pictures(engines().submit(jobs.inpaint(model="realvisxl-inpaint", size=(32, 32))))
    assert jobs.difference(made[0], jobs.stock(pipe)) <= 1
    assert not any(
        file.endswith(("vae/diffusion_pytorch_model.fp16.safetensors", "sdxl_vae.safetensors"))
        for file in hub.downloads
    )


def test_a_missing_repository_and_an_unreachable_hub(hub):
    with pytest.raises(ModelError, match=r"someone/nothing was not found.*HF_TOKEN"):
        resolve(Selection("someone/nothing"))
    hub.down = True
    with pytest.raises(StudioError, match="Check the connection"):
        resolve(Selection("someone/nothing"))
