"""What the page says of the machine and of who is asking, in one line above the tabs."""

import re
from html import escape

from shardstudio.engine.wording import counted
from shardstudio.errors import without_secrets
from shardstudio.settings import Settings
from shardstudio_ui.studio import Studio

_DEMO = (
    "They draw shapes at 64 pixels. They know red, orange, yellow, green, cyan, blue, purple, "
    "pink, white and black, and circle, square, triangle, diamond and star, as in “a red star on "
    "blue”. Without a control picture, the toy Flux gets only the colours right. For the real "
    "models, start on NVIDIA GPUs, without <code>--demo</code> and with <code>HF_TOKEN</code> set."
)


def banner_html(studio: Studio) -> str:
    settings, fault = studio.settings, studio.engine.fleet.host.fault
    line = _machine_html(settings, bool(fault)) + _account_html(settings)
    line = f'<div class="line">{line}</div>' if line else ""
    if not fault:
        return line
    return _fault_html(without_secrets(fault) if settings.shared else fault) + line


def _machine_html(settings: Settings, has_fault: bool) -> str:
    text = ""
    if count := len(settings.virtual_gpus):
        why = "" if "virtual_gpus" in settings.given or has_fault else "No GPU was found. "
        text = f"{why}<b>Running on {counted(count, 'virtual GPU')}</b>, on the CPU. "
    if not settings.demo:
        return f'<div class="machine">{text}</div>' if text else ""
    return (
        f'<details class="machine demo"><summary>{text}These are <b>toy demo models</b>. '
        f"<u>What they can draw</u></summary><div>{_DEMO}</div></details>"
    )


def _account_html(settings: Settings) -> str:
    """Every visitor gets the same page, so its script says whether this one is the owner."""
    owner = "<b>You are the owner.</b> " if settings.shared else ""
    title = "This browser forgets its forms, and a visitor's History. Download what you want first."
    link = f'<a href="logout" target="_self" title="{title}">Log out</a>'
    if settings.has_login:
        return f'<div class="account"><span class="for-owner">{owner}</span>{link}</div>'
    return f'<div class="account for-owner">{owner}{link}</div>' if owner else ""


def _fault_html(fault: str) -> str:
    text = re.sub("`(.*?)`", r"<code>\1</code>", escape(fault))
    return f'<p class="fault" role="alert"><b>Your GPUs are not in use.</b> {text}</p>'
