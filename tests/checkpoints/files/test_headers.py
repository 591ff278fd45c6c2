import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from shardstudio.checkpoints.files.headers import read_entries, read_shapes
from shardstudio.errors import ModelError
from tests.checkpoints import hollow


def file_of(header, data_bytes):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


def floats(count, end):
    return {"weight": {"dtype": "F32", "shape": [count], "data_offsets": [0, end]}}


WHOLE = file_of(floats(400, 1600) | {"__metadata__": {"format": "pt"}}, 1600)


def test_each_entry_spans_its_tensors_bytes(tmp_path):
    dtypes = (torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.float64, torch.uint8)
    tensors = {str(d): (torch.arange(3 * n) * n).view(n, 3).to(d) for n, d in enumerate(dtypes, 1)}
    tensors |= {"scalar": torch.tensor(7.0), "empty": torch.ones(0, 2)}
    save_file(tensors, path := tmp_path / "mixed.safetensors", metadata={"format": "pt"})
    assert read_shapes(path) == {key: tensor.shape for key, tensor in tensors.items()}
    for key, entry in read_entries(path).items():
        expected = tensors[key].flatten().view(torch.uint8).numpy().tobytes()
        assert path.read_bytes()[entry.start : entry.end] == expected, key


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (WHOLE[:-9], f"has {len(WHOLE) - 9:,} of its {len(WHOLE):,} bytes"),
        (WHOLE + b"extra", "has 5 bytes after its last tensor"),
        (file_of(floats(5, 16), 16), "has a tensor whose size does not match its shape"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (file_of(floats(4, 16) | {"twice": floats(4, 16)["weight"]}, 16), "has no readable"),
        (file_of({"weight": floats(4, 16)["weight"] | {"dtype": "X32"}}, 16), "has no readable"),
        (file_of({"weight": floats(4, 16)["weight"] | {"shape": [-2, -2]}}, 16), "has no readable"),
        (file_of(floats(4, 16) | {"__metadata__": {"rank": 4}}, 16), "has no readable"),
        (WHOLE[:20], "has no readable safetensors header"),
        (b"<!DOCTYPE html><title>Sign in</title>", "has no readable safetensors header"),
        (file_of({}, 0), "has no readable safetensors header"),
        (file_of({}, 4), "has no readable safetensors header"),
        (b"", "has no readable safetensors header"),
        (None, "has no readable safetensors header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_says_what_became_of_it(tmp_path, content, words):
    if content is not None:
        (tmp_path / "vae.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match=f"^mine is incomplete.*: vae.safetensors {words}"):
        read_shapes(tmp_path / "vae.safetensors", "mine")


def test_a_file_larger_than_memory_is_read_without_torch(tmp_path, pytestconfig):
    header = {"weight": {"dtype": "BF16", "shape": [2**37], "data_offsets": [0, 2**38]}}
    with (tmp_path / "hollow.safetensors").open("wb") as file:
        file.write(file_of(header, 0))
        hollow.add_hole(file, 2**38)
    script = (
        "import pathlib, sys; from shardstudio.checkpoints.files.headers import read_shapes\n"
        "print(read_shapes(pathlib.Path(sys.argv[1])), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, file.name]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert printed == f"{{'weight': ({2**37},)}} False\n"
