"""The settings of a server that change a picture. A job keeps its own, and a PNG records them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, ValidationError
from pydantic.dataclasses import dataclass

# By control map, the kinds of small model that make it. Each has a setting, such as depth_model.
MAP_MODELS = {"depth": ("depth",), "pose": ("person", "pose")}
MAP_KINDS = tuple(kind for kinds in MAP_MODELS.values() for kind in kinds)
_ModelName = Annotated[str, Field(pattern=r"^\P{C}+$", max_length=4096)]


@dataclass(frozen=True)
class Rendering:
    """One that is None is left to the server."""

    dtype: Annotated[str, Field(pattern="^(bfloat16|float16|float32)$")] | None = None
    fp8: StrictBool | None = None
    block_cache: Annotated[float, Field(ge=0, le=1)] | None = None
    depth_model: _ModelName | None = None
    int8: StrictBool | None = None
    person_model: _ModelName | None = None
    pose_model: _ModelName | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """They may come from anybody's PNG. A wrong one costs only itself."""
        found = cls()
        for name in vars(found):
            try:
                found = replace(found, **{name: values.get(name)})
            except ValidationError:
                continue
        return found

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def map_models(self) -> dict[str, str]:
        """Those that are given, by kind."""
        return {kind: model for kind in MAP_KINDS if (model := getattr(self, f"{kind}_model"))}

    def with_map_models(self, models: Mapping[str, str]) -> Self:
        """And with no others."""
        fields: dict[str, Any] = {f"{kind}_model": models.get(kind) for kind in MAP_KINDS}
        return replace(self, **fields)
