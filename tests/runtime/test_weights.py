import json

import psutil
import pytest

from shardstudio.checkpoints import Part
from shardstudio.checkpoints.hub.sources import open_source
from shardstudio.runtime.weights import files as weights
from tests.checkpoints import hollow


@pytest.mark.parametrize("single_file", [False, True])
@pytest.mark.posix
def test_reading_weights_takes_no_private_memory(tmp_path, single_file):
    size, path = 3 * 2**27, tmp_path / "hollow.safetensors"
    entry = {"dtype": "BF16", "shape": [3 * 2**13, 2**13], "data_offsets": [0, size]}
    header = json.dumps({"double_blocks.0.img_attn.qkv.weight": entry}).encode().ljust(120)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        hollow.add_hole(file, size)

    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before = private_bytes()
    part = Part(
        "FluxTransformer2DModel",
        source=open_source(str(path)),
        files=(path.name,),
        single_file=single_file,
    )
    layout = {f"transformer_blocks.0.attn.to_{name}.weight": (2**13, 2**13) for name in "qkv"}
    read = weights.Weights(part, layout)
    tensors = {key: read[key] for key in layout}
    # Reads every page. any() would too, but makes a private boolean copy.
    assert sum(tensor.nbytes for tensor in tensors.values() if not tensor.count_nonzero()) == size
    assert private_bytes() - before < size / 4
