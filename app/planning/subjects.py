"""Which profiles a request needs."""

from collections.abc import Mapping
from dataclasses import dataclass

from app.checkpoints import Stack
from app.checkpoints.lora_sizes import LoraSize, LoraSizes
from app.planning.profile import LoraOn, Profile, Profiles, Subject, config_json


@dataclass(frozen=True)
class StackProfiles:
    """They hold for every size of picture."""

    denoiser: Mapping[LoraOn, Profile]
    controlnets: Mapping[str, Profile]
    text_encoders: Mapping[str, Profile]
    encoding: Profile
    decoding: Profile

    @property
    def plain_denoiser(self) -> Profile:
        return self.denoiser[LoraOn.NOTHING]


def lora_on(lora: LoraSize | None) -> LoraOn:
    if lora is None:
        return LoraOn.NOTHING
    return LoraOn.EVERYTHING if lora.on_mlp else LoraOn.ALL_BUT_MLPS


def stack_profiles(
    stack: Stack, dtypes: Mapping[str, str], loras: LoraSizes, profiles: Profiles
) -> StackProfiles:
    def subject(name: str, **how: object) -> Subject:
        part = networks[name]
        return Subject(part.class_name, config_json(part.config), dtypes[name], **how)  # type: ignore[arg-type]

    networks, tokens = stack.trimmed().networks, stack.text_tokens
    # First, since the denoiser is traced with the arguments that they give it.
    controlnets = profiles([subject(name, text_tokens=tokens) for name in stack.controlnets])
    residuals = tuple(sorted({port.name for net in controlnets for port in net.outputs}))
    on_denoiser = [lora for block, lora in loras.items() if block not in stack.text_encoders]
    variants = sorted({LoraOn.NOTHING, *map(lora_on, on_denoiser)})
    encoding, decoding, *others = profiles(
        [
            subject("vae", method="encode"),
            subject("vae", method="decode"),
            *(
                subject(stack.denoiser, text_tokens=tokens, lora=variant, residuals=residuals)
                for variant in variants
            ),
            *(subject(name, text_tokens=tokens) for name in stack.text_encoders),
        ]
    )
    return StackProfiles(
        dict(zip(variants, others[: len(variants)], strict=True)),
        dict(zip(stack.controlnets, controlnets, strict=True)),
        dict(zip(stack.text_encoders, others[len(variants) :], strict=True)),
        encoding,
        decoding,
    )
