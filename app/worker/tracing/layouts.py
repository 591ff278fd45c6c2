"""Builds networks without weights, for the names and shapes that their files must have."""

import json
from collections.abc import Sequence

from app.checkpoints import Part
from app.errors import ModelError, StudioError
from app.families.family import Shapes
from app.planning.profile import Design
from app.worker import loading, weights
from app.worker.service import Channel, Service


class Builder(Service):
    def __init__(self, designs: Sequence[Design]) -> None:
        self._designs = designs

    def start(self, channel: Channel) -> list[Shapes]:
        return [layout(design) for design in self._designs]


def layout(design: Design) -> Shapes:
    try:
        model = loading.build(Part(design.class_name, json.loads(design.config_json)))
    except StudioError:
        raise
    except Exception as error:
        raise ModelError(
            f"The {design.class_name} cannot be built with its configuration "
            f"({type(error).__name__}: {error}). Download or copy the model again."
        ) from error
    return weights.layout_of(model)
