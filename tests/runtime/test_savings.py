"""Work that is not repeated, counted in FLOPs."""

import pytest
import transformers
from PIL import Image

from shardstudio.checkpoints import Selection, resolve
from shardstudio.engine.helpers.small_models import ControlMaps
from shardstudio.errors import BadInput
from shardstudio.imaging.io.reading import Picture
from shardstudio.planning import Workload, assumed
from shardstudio.protocol import Load
from shardstudio.runtime import virtual
from shardstudio.settings import Hardware, Settings
from shardstudio.worker.runner import Runner
from tests import jobs, tiny
from tests.planning import traced
from tests.planning.counting import SILENT


def test_prompts_are_cached_and_idle_controlnets_skipped(models):
    stack = resolve(Selection(str(models / "flux"), (str(models / "plain"),)))
    host = assumed([2**28] * 3, "vgpu")
    hardware = Hardware(
        strategy="stages",
        pin={"controlnet": 0, "text_encoder_2": 1, "transformer": 2, "vae": 2, "text_encoder": 1},
    )
    runner = Runner(
        Load(stack, host, hardware, traced.planner(stack, Workload(32, 32), host, hardware).plan())
    )
    runner.start(SILENT)

    def flops(prompt, **control):
        virtual.machine.reset_counters()
        request = jobs.flux(size=(32, 32), steps=4, controls=(jobs.control(**control),))
        runner.run(jobs.draw(request, stack, prompt), SILENT)
        return [card.flops for card in virtual.machine.cards[:2]]

    controlnet, text = flops("a cat")
    assert min(controlnet, text) > 0
    assert flops("a cat", end=0.5) == [controlnet // 2, 0]
    assert flops("a dog", scale=0) == [0, text]


def test_depth_maps_come_from_depth_anything_and_are_cached(tmp_path, hub):
    backbone = transformers.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=56,
        patch_size=14,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=16,
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
        head_hidden_size=8,
        initializer_range=0.3,
    )
    tiny.built(0, lambda: transformers.DepthAnythingForDepthEstimation(config)).save_pretrained(
        tmp_path
    )
    sizing = {
        "size": {"height": 56, "width": 56},
        "keep_aspect_ratio": True,
        "ensure_multiple_of": 14,
    }
    transformers.DPTImageProcessorPil(**sizing).save_pretrained(tmp_path)
    hub.add("depth-anything/Depth-Anything-V2-Small-hf", tmp_path)
    maps, picture = ControlMaps(Settings()), tiny.picture(48, 32)
    arguments = Picture(picture), jobs.control(preprocess="depth"), (48, 32), "crop", lambda _: None
    try:
        made = maps.make(*arguments)
    finally:
        maps.close()
    expected = transformers.pipeline("depth-estimation", str(tmp_path), device="cpu")(picture)[
        "depth"
    ]
    assert made.convert("L").getextrema() == (0, 255)
    assert abs(jobs.pixels(made.convert("L")) - jobs.pixels(expected)).mean() < 20
    assert maps.make(*arguments) is made


def test_another_kind_of_model_makes_no_depth_map(models):
    maps = ControlMaps(Settings(depth_model=str(models / "vae")))
    with pytest.raises(BadInput, match="vae is not a Depth Anything model"):
        maps.make(
            Picture(Image.new("RGB", (32, 32))),
            jobs.control(preprocess="depth"),
            (32, 32),
            "crop",
            print,
        )
