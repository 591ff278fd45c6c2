"""Small single files with real values give the picture that their weights give in diffusers."""

import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

from shardstudio.checkpoints import Selection, catalog, resolve
from shardstudio.checkpoints.catalog import CATALOG
from shardstudio.checkpoints.hub.download import missing_files
from shardstudio.cli.repeating import values_from
from shardstudio.engine import plans
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import ModelError
from shardstudio.imaging.io.writing import write_png
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records import request_records
from shardstudio.runtime.weights import loading
from shardstudio.settings import ASSETS, Settings
from shardstudio.store import Store
from tests import jobs, tiny
from tests.checkpoints import hollow, originals
from tests.checkpoints.originals import DENOISER, original_flux, original_klein, save, under
from tests.mock_hub import forget_answers
from tests.pipelines.cases import CASES


def changed(pipe):
    """So that the base's own weights would show."""
    for model in pipe.components.values():
        if isinstance(model, torch.nn.Module) and model is not getattr(pipe, "controlnet", None):
            next(model.parameters()).mul_(-1)
    return pipe


def assert_draws(engine, request, pipe):
    assert jobs.difference(jobs.pictures(engine.submit(request))[0], jobs.stock(pipe)) <= 1


def test_the_tests_flux_names_agree_with_diffusers_converter():
    """It takes only the real width, which single columns of weights can have cheaply."""
    shapes = tiny.flux_parts()["transformer"].state_dict()
    state = {key: torch.randn(len(value) * 96, 1) for key, value in shapes.items()}
    theirs = converters.convert_flux_transformer_checkpoint_to_diffusers(original_flux(state))
    assert theirs.keys() == state.keys()
    assert all(torch.equal(theirs[key], state[key]) for key in state)


@pytest.mark.parametrize(("prefix", "strategy"), [("", "stages"), (DENOISER, "tensor")])
def test_a_single_file_flux_transformer(engines, tmp_path, prefix, strategy):
    pipe = tiny.flux()
    pipe.transformer.proj_out.weight.mul_(-1)  # so that the base's own weights would show
    save_file(
        {prefix + k: v for k, v in original_flux(pipe.transformer.state_dict()).items()},
        tmp_path / "f.safetensors",
    )
    request = jobs.flux(model=str(tmp_path / "f.safetensors"), base="flux")
    assert (
        jobs.difference(
            jobs.pictures(engines(strategy=strategy).submit(request))[0], jobs.stock(pipe)
        )
        <= 1
    )


@pytest.mark.parametrize(
    ("name", "original", "base"),
    [
        ("fill", original_flux, "flux"),
        ("kontext", original_flux, "flux"),
        ("klein-edit", original_klein, "klein"),
    ],
)
def test_single_files_of_fill_kontext_and_klein(engines, tmp_path, name, original, base):
    case, file = CASES[name], tmp_path / "f.safetensors"
    pipe = case.make_pipe()
    pipe.transformer.proj_out.weight.mul_(-1)
    tensors = original(pipe.transformer.state_dict())
    save_file({DENOISER + key: tensor for key, tensor in tensors.items()}, file)
    made = jobs.pictures(engines().submit(replace(case.request, model=str(file), base=base)))
    assert jobs.difference(made[0], case.stock(pipe)) <= 1


@pytest.mark.parametrize(("channels", "projection"), [(4, ""), (9, ""), (9, ".weight")])
def test_a_single_file_sdxl_checkpoint(engines, tmp_path, channels, projection):
    pipe = changed(tiny.inpaint(channels))
    tensors, key = originals.sdxl_file(pipe), "conditioner.embedders.1.model.text_projection"
    if projection:  # as a linear layer has it, which is the other way round
        tensors[key + projection] = tensors.pop(key).T
    file = save(tensors, tmp_path / "sdxl.safetensors")
    assert_draws(engines(3), jobs.inpaint(model=str(file), base="inpaint"), pipe)


def test_a_lone_unet_with_diffusers_names(engines, tmp_path):
    pipe = tiny.inpaint()
    pipe.unet.conv_out.weight.mul_(-1)
    file = save(pipe.unet.state_dict(), tmp_path / "diffusion_pytorch_model.fp16.safetensors")
    assert_draws(engines(3), jobs.inpaint(model=str(file), base="inpaint"), pipe)


@pytest.mark.parametrize(
    ("marks", "metadata", "zero_snr"),
    [(["v_pred", "ztsnr"], None, True), ([], {"modelspec.prediction_type": "v"}, False)],
)
def test_v_prediction_is_told_from_the_file(engines, tmp_path, marks, metadata, zero_snr):
    pipe = tiny.inpaint(4)
    as_epsilon = jobs.stock(pipe, strength=1)
    tensors = originals.sdxl_file(pipe) | dict.fromkeys(marks, torch.zeros(0))
    file = save(tensors, tmp_path / "v.safetensors", metadata)
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        pipe.scheduler.config,
        prediction_type="v_prediction",
        rescale_betas_zero_snr=zero_snr,
        **{"timestep_spacing": "trailing"} if zero_snr else {},
    )
    request = jobs.inpaint(model=str(file), base="inpaint", strength=1)
    (made,) = jobs.pictures(engines().submit(request))
    assert (
        jobs.difference(made, jobs.stock(pipe, strength=1)) <= 1 < jobs.difference(made, as_epsilon)
    )


def test_an_all_in_one_flux_uses_its_own_parts(engines, tmp_path):
    pipe = changed(tiny.flux())
    tensors = under(DENOISER, original_flux(pipe.transformer.state_dict()))
    file = save(tensors | originals.flux_parts_of_a_file(pipe), tmp_path / "all.sft")
    assert_draws(engines(), jobs.flux(model=str(file), base="flux"), pipe)


@pytest.mark.parametrize("kind", ["xlabs", "union"])
def test_lone_parts_replace_a_folders_own(engines, tmp_path, kind):
    pipe = tiny.flux(kind)
    for model in (pipe.vae, pipe.text_encoder, pipe.text_encoder_2):
        next(model.parameters()).mul_(-1)
    net = pipe.controlnet
    files = {
        "vae": originals.original_vae(pipe.vae),
        "text_encoder": originals.original_clip(pipe.text_encoder),
        "text_encoder_2": originals.original_t5(pipe.text_encoder_2),
        "net": originals.original_xlabs(net) if kind == "xlabs" else net.state_dict(),
    }
    paths = {name: str(save(own, tmp_path / f"{name}.safetensors")) for name, own in files.items()}
    control = jobs.control(controlnet=paths.pop("net"), mode=1)
    assert_draws(engines(), jobs.flux(controls=(control,), **paths), pipe)


def test_lone_parts_of_sdxl_and_klein(engines, tmp_path):
    pipe, case, engine = tiny.inpaint(), CASES["klein-edit"], engines()
    klein = case.make_pipe()
    for model in (pipe.vae, pipe.text_encoder_2, klein.vae, klein.text_encoder):
        next(model.parameters()).mul_(-1)

    def file(name, tensors):
        return str(save(tensors, tmp_path / f"{name}.safetensors"))

    parts = {
        "vae": file("sdxl_vae", originals.original_vae(pipe.vae)),
        "text_encoder_2": file("clip_g", pipe.text_encoder_2.state_dict()),
    }
    assert_draws(engine, jobs.inpaint(**parts), pipe)
    parts = {
        "vae": file("flux2-vae", klein.vae.state_dict()),
        "text_encoder": file("qwen", klein.text_encoder.state_dict()),
    }
    (made,) = jobs.pictures(engine.submit(replace(case.request, **parts)))
    assert jobs.difference(made, case.stock(klein)) <= 1


def test_a_file_that_would_not_load_is_refused_before_it_is_planned(models, tmp_path):
    resolver = Resolver(Settings(models_dir=models), virtual=True)
    whole, key = original_flux(tiny.flux().transformer.state_dict()), "double_blocks.2.img_mlp.0"

    def subject(name, tensors):
        file = save(tensors, tmp_path / f"{name}.safetensors")
        return plans.subject(resolver, "flux", {"model": str(file), "base": "flux"})

    with pytest.raises(ModelError, match=f"a.safetensors holds .* {key}.bias is missing"):
        subject("a", {k: v for k, v in whole.items() if k != f"{key}.bias"})
    with pytest.raises(ModelError, match=rf"{key}.weight is \(3, 32\), not \(128, 32\)"):
        subject("b", whole | {f"{key}.weight": torch.ones(3, 32)})
    (notice,) = subject("c", whole | {"extra.weight": torch.ones(2, 2)}).notices
    assert "1 weights that no layer takes, such as extra.weight" in notice


@pytest.fixture
def comfy(hub, models, tmp_path):
    """A folder of lone files with the settings that no shape tells as in the real Flux.

    The Hub has nothing but the T5 tokenizer.
    """
    transformer = {
        "attention_head_dim": 128,
        "num_attention_heads": 1,
        "axes_dims_rope": (16, 56, 56),
    }
    parts = tiny.flux_parts(**transformer)
    config = parts["text_encoder"].config.to_dict()
    real = {"vocab_size": 49408, "max_position_embeddings": 77, "num_attention_heads": 1}
    clip = type(parts["text_encoder"])
    parts["text_encoder"] = tiny.built(1, lambda: clip(clip.config_class(**config | real)))
    config = parts["vae"].config
    real = {"block_out_channels": (32,) * 4, "norm_num_groups": 32}
    real |= {"scaling_factor": 0.3611, "shift_factor": 0.1159}
    parts["vae"] = tiny.built(3, lambda: diffusers.AutoencoderKL.from_config({**config, **real}))
    parts["tokenizer"] = type(parts["tokenizer"]).from_pretrained(
        ASSETS / "tokenizers/clip", model_max_length=77
    )
    parts["tokenizer_2"].model_max_length = 512
    parts["scheduler"] = type(parts["scheduler"])(shift=3.0, use_dynamic_shifting=True)
    pipe, folder = tiny.quiet(diffusers.FluxPipeline(**parts)), tmp_path / "comfy"
    save(original_flux(pipe.transformer.state_dict()), folder / "unet/dev.sft")
    save(originals.original_clip(pipe.text_encoder), folder / "clip/one.safetensors")
    save(originals.original_t5(pipe.text_encoder_2), folder / "clip/two.safetensors")
    vae = originals.original_vae(pipe.vae)
    save(vae, folder / "vae/three.safetensors")
    for name in ("sd3", "sd3.5/diffusion_pytorch_model"):
        save({key: -2 * v.double() for key, v in vae.items()}, folder / f"vae/{name}.safetensors")
    hub.add("google-t5/t5-small", models / "flux/tokenizer_2")
    return folder, pipe


def test_flux_runs_from_a_folder_with_no_token(cli, comfy, hub, tmp_path):
    folder, pipe = comfy
    flags = "--virtual-gpus 2 --model dev.sft --prompt cat --size 32x32 --steps 2 --seed 0"
    code, out, errors = cli(
        "generate", "flux", *flags.split(), "--models-dir", folder, "--out", tmp_path / "out"
    )
    assert code == 0, errors
    generator = torch.Generator().manual_seed(0)
    expected = pipe("cat", width=32, height=32, num_inference_steps=2, generator=generator).images[
        0
    ]
    assert jobs.difference(jobs.pixels(out.strip()), jobs.pixels(expected)) <= 1
    assert {file.rpartition("/")[0] for file in hub.downloads} == {"google-t5/t5-small"}
    assert "vae/three.safetensors as its VAE" in errors
    assert read_record(Path(out.strip()))["run"]["parts"]["text_encoder"] == "clip/one.safetensors"


def test_a_job_and_its_picture_keep_the_parts_that_were_found(comfy, engines, tmp_path):
    folder, _ = comfy

    def start():
        return engines(settings={"models_dir": folder}, store=Store.open(tmp_path / "data"))

    (engine := start()).pause(True)
    engine.submit(jobs.flux(model="dev.sft", controls=(), size=(32, 32), steps=1))
    engine.close()
    shutil.copy(folder / "vae/three.safetensors", folder / "vae/ae.safetensors")  # the usual name
    engine = start()
    [resumed], new = engine.jobs(), engine.submit(jobs.flux(model="dev.sft", controls=()))
    needs = jobs.wait_until(lambda: resumed.known_needs)
    assert [Path(n.selection.vae).stem for n in (needs, new.needs)] == ["three", "ae"]
    found = engine.preparer.resolve(resumed, 0).found
    record = {"pipeline": "flux", "prompt": "", "model": "dev.sft", "run": {"parts": found}}
    record = request_records.record_of(resumed.batch.request, "", 0, (32, 32), str) | record
    png = write_png(tiny.picture(), tmp_path / "made.png", record)
    repeated = values_from(png, "flux", {}, engine.settings, print)
    assert repeated["vae"] == "vae/three.safetensors"


def test_a_missing_part_is_named_where_the_base_is_gated(comfy, hub, models):
    folder, _ = comfy
    hub.add(repo := CATALOG["flux-dev"].repo, models / "flux")
    hub.gated.add(repo)
    parts = {"text_encoder": "clip/one.safetensors", "text_encoder_2": "clip/two.safetensors"}
    selection = Selection(
        str(folder / "unet/dev.sft"), **{k: str(folder / v) for k, v in parts.items()}
    )
    with pytest.raises(ModelError, match=r"dev.sft holds no VAE.*--models-dir.*is gated"):
        resolve(selection)


def test_a_whole_sdxl_file_needs_no_connection(hub, tmp_path):
    hub.down = True
    stack = resolve(Selection(str(hollow.write(tmp_path / "xl.safetensors", hollow.sdxl()))))
    first, second = (loading.helper(stack.helpers[name]) for name in stack.family.tokenizers)
    ids = [49406, 320, 1125, 539, 320, 2368, 49407]
    assert first("a photo of a cat", padding="max_length").input_ids == ids + [49407] * 70
    assert second("a photo of a cat", padding="max_length").input_ids == ids + [0] * 70
    assert not (hub.requests or missing_files(stack.parts))


def test_the_catalogs_gguf_flux_needs_no_token_and_then_no_connection(
    cli, comfy, hub, tmp_path, monkeypatch
):
    folder, pipe = comfy
    files, quantised = CATALOG["flux-dev-q8"].files, tmp_path / "dev.gguf"
    meant = originals.write_gguf(original_flux(pipe.transformer.state_dict()), quantised, ["F16"])
    originals.load_original(pipe.transformer, original_flux, meant)
    hub.repos[files["transformer"].repo] = {files["transformer"].file: quantised.read_bytes()}
    sizes = {name: len(data) for repo in hub.repos.values() for name, data in repo.items()}
    # Until its file is here, a catalog model is planned as the real one.
    small = {**pipe.transformer.config, "_class_name": "FluxTransformer2DModel"}
    monkeypatch.setitem(catalog.architectures(), "flux-dev", small)
    flags = "--virtual-gpus 2 --model flux-dev-q8 --prompt cat --size 32x32 --steps 2 --seed 0"
    generator = torch.Generator().manual_seed(0)
    expected = pipe("cat", width=32, height=32, num_inference_steps=2, generator=generator).images
    for hub.down in (False, True):
        forget_answers()
        code, out, errors = cli(
            "generate", "flux", *flags.split(), "--models-dir", folder, "--out", tmp_path / "out"
        )
        assert code == 0, errors
        assert jobs.difference(jobs.pixels(out.strip()), jobs.pixels(expected[0])) <= 1
    assert len(hub.downloads) == len(set(hub.downloads)) <= len(sizes)
