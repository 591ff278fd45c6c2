"""Reads a picture's settings, whichever tool made it."""

from pathlib import Path

from shardstudio.errors import BadInput
from shardstudio.imaging.metadata import comfy, invoke, png_record, webui
from shardstudio.imaging.metadata.foreign import Foreign
from shardstudio.requests.prompts.prompt_tags import split_tags


def own_prompt(path: Path) -> str:
    """Without its LoRA tags. It is empty if the picture has none."""
    try:
        texts = png_record.read_settings(path)
        if png_record.KEY in texts:
            prompt = png_record.read_record(path).get("prompt")
        else:
            found, _ = read_foreign(texts, path.name)
            prompt = found and found.prompt
    except BadInput:
        return ""
    text = split_tags(prompt)[0].strip() if isinstance(prompt, str) else ""
    return text.encode(errors="replace").decode()


def read_foreign(texts: dict[str, str], name: str) -> tuple[Foreign | None, str | None]:
    """From the texts of the file of that name: the settings, and the tool that made it."""
    graph = comfy.read_graph(texts.get("prompt", ""), name)
    # Some of ComfyUI's savers add `parameters`, which has a prompt that a node worked out.
    found = graph if graph and graph.prompt else webui.read_parameters(texts.get("parameters", ""))
    found = found or graph or invoke.read_metadata(texts.get("invokeai_metadata", ""))
    return found, (graph or found).tool if found else None
