"""What several commands do alike."""

import sys
from pathlib import Path

from app.engine import hosts
from app.engine.measurements import Measurements
from app.errors import BadInput
from app.events import Notice
from app.planning import Host
from app.protocol import Update
from app.requests import Lora
from app.settings import Settings


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def say_notice(update: Update) -> None:
    if isinstance(update, Notice):
        say(f"note: {update.text}")


def find_gpus(settings: Settings) -> tuple[Settings, Host]:
    found, host = hosts.detect(settings)
    if host.fault:
        say(f"warning: {host.fault}")
        say("Until then, two virtual GPUs are used, and the toy demo models by default.")
    elif found.virtual_gpus and not settings.virtual_gpus:
        say("No GPU was found, so two virtual ones are used, and the demo models by default.")
    return found, host


def measurements_of(host: Host, settings: Settings) -> Measurements:
    measurements = Measurements(host, settings.hang_seconds)
    if measurements.are_missing(settings.hardware):
        say("Measuring the GPUs")
        measurements.measure(settings.hardware, say_notice)
    return measurements


def lora(text: str) -> Lora:
    """FILE or FILE:WEIGHT. A file's own name may have colons."""
    source, colon, weight = text.rpartition(":")
    if not colon or Path(text).suffix == ".safetensors":
        return Lora(text)
    try:
        return Lora(source, float(weight))
    except ValueError:
        raise BadInput(f"LoRA weight '{weight}' is not a number. Write FILE:0.8.") from None
