"""What the pipelines of the Flux family have in common."""

from shardstudio.checkpoints import Stack, catalog


def advice_for(model: str | None, stack: Stack) -> catalog.Entry:
    """A model without a guidance embedding is distilled like schnell, whatever its name."""
    entry = catalog.recommended(model or "", stack.kind)
    if entry.demo or stack.networks["transformer"].config.get("guidance_embeds"):
        return entry
    return catalog.CATALOG["flux-schnell"]


def steps_run(steps: int, strength: float) -> int:
    """Flux's pipelines round up, where SDXL's round down."""
    return steps - int(steps - steps * strength)
