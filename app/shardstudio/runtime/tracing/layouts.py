"""Builds networks without weights, for the names and shapes that their files must have."""

import json

from shardstudio.checkpoints import Part
from shardstudio.errors import ModelError, StudioError
from shardstudio.models.shapes import Shapes
from shardstudio.planning.cost.profile import Design
from shardstudio.runtime.weights import files, loading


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
    return files.layout_of(model)
