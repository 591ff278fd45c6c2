"""The Hardware tab's own fields, and the settings that they stand for."""

from collections.abc import Sequence

import gradio as gr

from shardstudio.errors import BadInput
from shardstudio.planning import Card
from shardstudio.planning.strategies import STRATEGIES
from shardstudio.settings import COMPONENT_LABELS, COMPONENTS, LABELS, Hardware
from shardstudio.units import GIB, MAX_BYTES, exact_text
from shardstudio_ui.studio import Form

_AS_NAMED = ("strategy", "prefer", "dtype", "fp8", "compile", "via_host")
_ANYWHERE = -1
_SWITCHES = {
    "fp8": "Halves the denoiser's memory. Changes the picture.",
    "compile": "The first picture of each size is slow.",
    "via_host": "For GPUs whose direct copies go wrong.",
}


def lay_out(cards: Sequence[Card], hardware: Hardware) -> Form:
    now, gpus = shown(cards, hardware), [(f"GPU {card.index}", card.index) for card in cards]

    def named(name: str) -> Form:
        return {"value": now[name], "label": LABELS[name], "elem_id": f"hardware-{name}"}

    wishes = [("One picture soonest", "latency"), ("Most pictures", "throughput")]
    form: Form = {
        "gpus": gr.CheckboxGroup(gpus, **named("gpus")),
        "strategy": gr.Radio(["auto", *STRATEGIES], **named("strategy")),
        "prefer": gr.Radio(wishes, **named("prefer")),
        "dtype": gr.Dropdown(list(Hardware.options()["dtype"].choices), **named("dtype")),
    }
    # The bounds are checked in `read`, since Gradio's own complaint does not name the field.
    with gr.Accordion(LABELS["cap"], open=False):
        gr.HTML('<p class="hint">The most to use on each GPU. 0 is no cap.</p>')
        with gr.Row():
            for label, index in gpus:
                key = f"cap_{index}"
                form[key] = gr.Number(now[key], label=f"{label} (GiB)", min_width=150)
    with gr.Accordion(LABELS["pin"], open=False), gr.Row():
        for name in COMPONENTS:
            form[f"pin_{name}"] = gr.Dropdown(
                [("Anywhere", _ANYWHERE), *gpus],
                value=now[f"pin_{name}"],
                label=COMPONENT_LABELS[name],
                min_width=150,
            )
    with gr.Accordion("Switches", open=False):
        form |= {name: gr.Checkbox(info=info, **named(name)) for name, info in _SWITCHES.items()}
        form["block_cache"] = gr.Number(
            step=0.01,
            info="Flux only; 0 is off, try 0.1. Changes the picture.",
            **named("block_cache"),
        )
    return form


def shown(cards: Sequence[Card], hardware: Hardware) -> Form:
    values = {name: getattr(hardware, name) for name in (*_AS_NAMED, "block_cache")}
    values["gpus"] = list(hardware.gpus or (card.index for card in cards))
    for card in cards:  # a cap is kept in whole bytes, and its shortest form is what was typed
        text = exact_text(hardware.cap.get(card.index, 0))
        values[f"cap_{card.index}"] = float(text.removesuffix("GiB"))
    return values | {f"pin_{name}": hardware.pin.get(name, _ANYWHERE) for name in COMPONENTS}


def read(cards: Sequence[Card], values: Form, reserve: int | None) -> Hardware:
    caps = {card.index: _cap_bytes(card, values[f"cap_{card.index}"] or 0) for card in cards}
    pins = {name: values[f"pin_{name}"] for name in COMPONENTS}
    return Hardware(
        **for_any_cards(values),
        reserve=reserve,
        gpus=None if len(values["gpus"]) == len(cards) else tuple(sorted(values["gpus"])),
        cap={index: size_bytes for index, size_bytes in caps.items() if size_bytes},
        pin={name: index for name, index in pins.items() if index not in (_ANYWHERE, None)},
    )


def for_any_cards(values: Form) -> Form:
    """The settings that name no card."""
    if not 0 <= (threshold := values["block_cache"] or 0) <= 1:
        raise BadInput(f"{LABELS['block_cache']} is {threshold:g}. Use a number from 0 to 1.")
    return {name: values[name] for name in _AS_NAMED} | {"block_cache": float(threshold)}


def _cap_bytes(card: Card, gib: float) -> int:
    if not 0 <= gib * GIB <= MAX_BYTES:
        raise BadInput(
            f'GPU {card.index} has {gib:g} GiB in "{LABELS["cap"]}". Use a number from 0, which '
            f"is no cap, to {MAX_BYTES // GIB}."
        )
    return int(gib * GIB)
