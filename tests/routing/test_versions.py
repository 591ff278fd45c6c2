"""On other versions of its libraries, routing imports, and then works or says what is missing."""

import shutil
import subprocess
import sys
from pathlib import Path

import accelerate.hooks
import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry

import shardstudio.routing
from shardstudio.routing import RoutingError, route
from tests import tiny
from tests.routing import families
from tests.routing.additions import ADDITIONS, Script
from tests.routing.helpers import assert_same, cut, gpu, run, with_cut_denoiser


def test_the_package_imports_when_copied_alone_beside_a_torch_that_lacks_names(tmp_path):
    shutil.copytree(Path(shardstudio.routing.__file__).parent, tmp_path / "copied")
    script = """
import sys, torch, torch.utils.weak
del torch.compiler.disable, torch.compiler.is_dynamo_compiling, torch.utils.weak.WeakIdKeyDictionary
import copied
print({'shardstudio', 'diffusers', 'accelerate'} & set(sys.modules))
"""
    out = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert out.strip() == "set()"


def assert_refused(pipe, name, library):
    with pytest.raises(RoutingError, match=rf"needs \S*{name}\S*, which {library} \d"):
        route(pipe)
    assert type(pipe) is diffusers.FluxPipeline
    assert not pipe.transformer._forward_pre_hooks


@pytest.mark.parametrize(
    ("owner", "name", "library"),
    [
        (diffusers.DiffusionPipeline, "_execution_device", "diffusers"),
        (accelerate.hooks, "AlignDevicesHook", "accelerate"),
        (torch.utils.weak, "WeakIdKeyDictionary", "torch"),
        (torch.compiler, "is_dynamo_compiling", "torch"),
    ],
)
def test_a_name_that_is_gone_is_refused_before_any_change(monkeypatch, owner, name, library):
    pipe = families.flux()
    monkeypatch.delattr(owner, name)
    assert_refused(pipe, name, library)


@pytest.mark.parametrize(
    ("owner", "function", "name", "library"),
    [
        (accelerate.hooks, "add_hook_to_module", "_hf_hook", "accelerate"),
        (HookRegistry, "check_if_exists_or_initialize", "_diffusers_hook", "diffusers"),
    ],
)
def test_hooks_that_are_kept_elsewhere_are_refused(monkeypatch, owner, function, name, library):
    monkeypatch.setattr(owner, function, lambda module, *_: setattr(module, "_renamed", None))
    assert_refused(families.flux(), name, library)


def test_a_cache_that_has_changed_inside_is_refused(machine):
    script = Script(route(with_cut_denoiser(families.wan())))
    ADDITIONS["seacache"](script)
    del script.pipe.transformer._diffusers_hook.hooks["sea_cache_root"].state_manager._state_cache
    with pytest.raises(RoutingError, match=r"needs state_manager\._state_cache"):
        script.draw()


def test_a_known_class_with_other_parts_is_routed_by_the_general_rule(machine):
    class CLIPTextModel(torch.nn.Module):
        """As in transformers 4, whose layers are one level down."""

        dtype = torch.float32

        def __init__(self, inner):
            super().__init__()
            self.text_model = inner

        def forward(self, *args, **kwargs):
            return self.text_model(*args, **kwargs)

    pipe = families.flux()
    expected = run(pipe)
    pipe.to(gpu(0)).text_encoder = CLIPTextModel(tiny.clip())
    cut(pipe.text_encoder.text_model, 2, first=1, second=2)
    pipe.text_encoder.device = gpu(1)
    assert_same(run(route(pipe, strict=True)), expected)
