"""What the Hardware tab calls its settings. Messages use the same words."""

LABELS = {
    "gpus": "GPUs",
    "strategy": "Strategy",
    "prefer": "Aim of auto",
    "dtype": "Precision",
    "cap": "Memory caps",
    "pin": "Pins",
    "fp8": "Store in fp8",
    "compile": "Compile the blocks",
    "via_host": "Copy through host memory",
    "block_cache": "First-block caching",
}
COMPONENT_LABELS = {
    "transformer": "Transformer",
    "unet": "UNet",
    "controlnet": "ControlNet",
    "controlnet_2": "ControlNet 2",
    "text_encoder": "Text encoder",
    "text_encoder_2": "Text encoder 2",
    "vae": "VAE",
}


def setting_text(name: str) -> str:
    """For a message that both the page and the command line show."""
    return f'"{LABELS[name]}" (--{name.replace("_", "-")})'
