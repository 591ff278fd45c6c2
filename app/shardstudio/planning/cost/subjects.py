"""Which profiles a request needs."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardstudio.checkpoints import Stack
from shardstudio.planning.cost.profile import Profile, Profiles, Subject, config_json


@dataclass(frozen=True)
class StackProfiles:
    """They hold for every size of picture."""

    denoiser: Profile
    controlnets: Mapping[str, Profile]
    text_encoders: Mapping[str, Profile]
    encoding: Profile
    decoding: Profile


def stack_profiles(stack: Stack, dtypes: Mapping[str, str], profiles: Profiles) -> StackProfiles:
    def subject(name: str, **how: object) -> Subject:
        part = networks[name]
        return Subject(part.class_name, config_json(part.config), dtypes[name], **how)  # type: ignore[arg-type]

    networks, tokens = stack.trimmed().networks, stack.text_tokens
    # First, since the denoiser is traced with the arguments that they give it.
    controlnets = profiles([subject(name, text_tokens=tokens) for name in stack.controlnets])
    residuals = tuple(sorted({port.name for net in controlnets for port in net.outputs}))
    encoding, decoding, denoiser, *text_encoders = profiles(
        [
            subject("vae", method="encode"),
            subject("vae", method="decode"),
            subject(stack.denoiser, text_tokens=tokens, residuals=residuals),
            *(subject(name, text_tokens=tokens) for name in stack.text_encoders),
        ]
    )
    return StackProfiles(
        denoiser,
        dict(zip(stack.controlnets, controlnets, strict=True)),
        dict(zip(stack.text_encoders, text_encoders, strict=True)),
        encoding,
        decoding,
    )
