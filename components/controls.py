"""The controls that both tabs have, and what they add to a request."""

from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from app import catalog, pipelines
from app.errors import BadInput
from app.imaging.metadata import Record
from app.prompt_lists import read_prompts, split_prompts
from app.requests import MAX_SEED, Lora
from app.units import parse_size
from components.studio import PRIVATE, Form, Studio, explained, is_owner, on

Question = tuple[str, Form]
AUTO_SIZE = "auto"
LORA_SLOTS = 4
_SIZES = ("1024x1024", "1216x832", "832x1216", "1344x768", "768x1344", "768x768", "512x512")


def chooser(studio: Studio, kind: str, label: str, *, optional: str = "", **options: Any) -> Any:
    """``optional`` names the empty choice. The owner may also type a Hub id or a path."""
    choices = [(optional, "")] * bool(optional) + studio.choices(kind)
    value = choices[0][1] if choices else None
    dropdown = gr.Dropdown(choices, value=value, label=label, allow_custom_value=True, **options)

    def offer(request: gr.Request) -> Any:
        return gr.update(
            choices=[(optional, "")] * bool(optional) + studio.choices(kind, is_owner(request))
        )

    if studio.settings.shared and studio.settings.offer:
        gr.context.Context.root_block.load(offer, None, dropdown, **PRIVATE)
    return dropdown


def prompt_box(placeholder: str) -> Form:
    return {"prompt": gr.Textbox(label="Prompt", lines=2, placeholder=placeholder)}


def sampling(studio: Studio, kind: str) -> Form:
    settings = studio.settings
    advice, limits = (
        catalog.default(*pipelines.kinds_of(kind), demo=settings.demo),
        settings.limits,
    )
    sizes = [
        ("Follow the picture", AUTO_SIZE),
        *(("64x64", "128x128") if settings.demo else _SIZES),
    ]
    form = {
        "size": gr.Dropdown(
            sizes,
            value=AUTO_SIZE,
            label="Size",
            info="Or type WIDTHxHEIGHT.",
            allow_custom_value=True,
        )
    }
    with gr.Row():
        form["steps"] = gr.Slider(
            1,
            max(2, limits.max_steps),
            min(advice.steps or 1, limits.max_steps),
            step=1,
            label="Steps",
        )
        form["guidance"] = gr.Slider(0, 50, advice.guidance, step=0.1, label="Guidance")
    form["seed"] = gr.Number(
        -1, label="Seed", info="-1 draws one.", precision=0, minimum=-1, maximum=MAX_SEED
    )
    return form


def models(studio: Studio, kind: str) -> Form:
    form = {
        "model": chooser(studio, kind, "Model"),
        "vae": chooser(studio, "vae", "VAE", optional="The model's own"),
        "base": chooser(
            studio,
            kind,
            "Base",
            optional="Automatic",
            info="Supplies what a single-file model lacks.",
        ),
    }
    for slot in range(LORA_SLOTS):
        with gr.Row():
            form[f"lora_{slot}"] = chooser(
                studio, "lora", f"LoRA {slot + 1}", optional="None", min_width=140
            )
            form[f"lora_weight_{slot}"] = gr.Slider(
                -4, 4, 1, step=0.05, label=f"Weight {slot + 1}", min_width=140
            )
    return form


def batch(studio: Studio, prompt: Any) -> Form:
    most = max(2, studio.settings.limits.max_count)
    form = {
        "count": gr.Slider(1, most, 1, step=1, label="Count", info="Pictures for each prompt."),
        "prompt_list": gr.Checkbox(label="Each line of the prompt is its own prompt"),
    }
    upload = gr.UploadButton("Open a list of prompts", size="sm", elem_classes="prompt-file")

    def opened(path: str) -> tuple[str, bool]:
        with explained():
            return "\n".join(read_prompts(Path(path))), True

    upload.upload(opened, upload, [prompt, form["prompt_list"]], **PRIVATE)
    return form


def size_of(values: Form) -> tuple[int, int] | None:
    return None if values["size"] in (AUTO_SIZE, "", None) else parse_size(values["size"])


def loras_of(values: Form) -> tuple[Lora, ...]:
    slots = ((values[f"lora_{slot}"], values[f"lora_weight_{slot}"]) for slot in range(LORA_SLOTS))
    return tuple(Lora(name, weight) for name, weight in slots if name)


def request_fields(values: Form) -> Form:
    prompt = values["prompt"] or ""
    return {
        **{name: values[name] or None for name in ("model", "vae", "base")},
        **{name: values[name] for name in ("steps", "guidance", "count")},
        "prompts": split_prompts(prompt) if values["prompt_list"] else (prompt,),
        "loras": loras_of(values),
        "size": size_of(values),
        "seed": None if values["seed"] in (None, -1) else values["seed"],
    }


def restored_fields(record: Record) -> Form:
    values = {name: record[name] for name in ("prompt", "model", "steps", "guidance", "seed")}
    values |= {name: record[name] or "" for name in ("vae", "base")}
    values |= {"count": 1, "prompt_list": False}
    values["size"] = AUTO_SIZE if record["auto_size"] else "{}x{}".format(*record["size"])
    if len(record["loras"]) > LORA_SLOTS:
        raise BadInput(
            f"The picture has more than {LORA_SLOTS} LoRAs. Use the command line for it."
        )
    for slot in range(LORA_SLOTS):
        lora = record["loras"][slot] if slot < len(record["loras"]) else {"name": "", "weight": 1}
        values |= {f"lora_{slot}": lora["name"], f"lora_weight_{slot}": lora["weight"]}
    return values


def for_screen(image: Image.Image, longest: int = 1280) -> Image.Image:
    """A copy that is quick to show and large enough to paint on."""
    scale = min(longest / max(image.size), max(1, 512 // max(image.size)))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)


def question(kind: str, values: Form, **more: Any) -> Question:
    names: Form = {name: values[name] or None for name in ("model", "vae", "base")}
    sizing = {"loras": loras_of(values), "size": size_of(values), "steps": values["steps"]}
    return kind, names | sizing | more


def follow_advice(
    studio: Studio, form: Form, kind: str, triggers: list[Any], fields: tuple[str, ...]
) -> None:
    """Choosing a model sets its recommended values."""

    def advise(values: Form, request: gr.Request) -> list[Any]:
        given = {"model": values["model"], "base": values["base"] or None}
        if "controlnet_0" in values:
            given["controls"] = [{"controlnet": values["controlnet_0"], "mode": 0}]
        advice = studio.engine.subject(kind, given, is_owner(request)).request
        return [getattr(advice, name) for name in fields]

    inputs: Form = {name: form[name] for name in ("model", "base", "controlnet_0") if name in form}
    on(triggers, advise, inputs, [form[name] for name in fields])
