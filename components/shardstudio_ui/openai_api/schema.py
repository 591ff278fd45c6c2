"""What is sent and answered, under OpenAI's names. The requests check our own fields' ranges."""

import re
from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json

from shardstudio.requests.options import Text
from shardstudio.units import parse_size

Format = Literal["png", "jpeg", "webp"]
# OpenAI's fields that tune its own models, or name its customers.
_UNUSED = {"quality", "style", "moderation", "complexity", "input_fidelity", "partial_images"}
_UNUSED |= {"user", "safety_identifier", "store", "encrypted_edit_state"}


class _Asked(BaseModel):
    model_config = ConfigDict(extra="allow")

    prompt: Text
    model: Text | None = None
    n: Annotated[int, Field(ge=1, le=10_000)] = 1
    size: Text = "auto"
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Format = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None
    background: Literal["auto", "opaque", "transparent"] = "auto"
    stream: bool = False

    seed: int | None = None
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: Text | None = None
    sampler: Text | None = None
    loras: dict[Text, float] | list[Text] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, sent: Any) -> Any:
        """Front ends send an empty setting as null or as empty text."""
        if not isinstance(sent, dict):
            return sent
        return {name: value for name, value in sent.items() if value not in (None, "")}

    @property
    def wanted_size(self) -> tuple[int, int] | None:
        """Raises BadInput."""
        return None if self.size.lower() == "auto" else parse_size(self.size)

    @property
    def unknown_fields(self) -> list[str]:
        return sorted((self.model_extra or {}).keys() - _UNUSED)


class Generation(_Asked):
    model_config = ConfigDict(strict=True)


class Edit(_Asked):
    """A form, in which every value is text."""

    image: list[UploadFile] = []
    mask: UploadFile | None = None
    strength: float | None = None
    grow: int | None = None
    feather: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_brackets_read(cls, sent: dict[str, Any]) -> dict[str, Any]:
        """Clients spell a list as image[] or image[0], and a map as loras[NAME] or in JSON."""
        fields: dict[str, Any] = {}
        numbered: list[tuple[int, Any]] = []
        loras, weights = list[Any](), dict[str, Any]()
        for name, value in sent.items():
            values = value if isinstance(value, list) else [value]
            if indexed := re.fullmatch(r"image(?:\[([0-9]{0,4})\])?", name):
                numbered += ((int(indexed[1] or 0), image) for image in values)
            elif name in ("loras", "loras[]"):
                loras += filter(None, values)
            elif keyed := re.fullmatch(r"loras\[(.+)\]", name):
                weights[keyed[1]] = value
            else:
                fields[name] = value
        if loras and weights:
            raise ValueError("give loras as a list or as a map, not as both")
        if len(loras) == 1 and re.match(r'[\[{]\s*["\]}]', str(loras[0])):
            loras = from_json(loras[0])
        images = [image for _, image in sorted(numbered, key=lambda pair: pair[0])]
        return fields | {"image": images, "loras": weights or loras or None}

    @property
    def unknown_files(self) -> list[str]:
        extra = (self.model_extra or {}).items()
        values = ((name, value if isinstance(value, list) else [value]) for name, value in extra)
        return [name for name, sent in values if not all(isinstance(one, str) for one in sent)]


class Picture(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int | None


class Pictures(BaseModel):
    created: int
    model: str
    size: str
    output_format: str
    notices: list[str]
    data: list[Picture]


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "shardstudio"
    name: str
    tasks: list[str]


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class State(BaseModel):
    status: Literal["ok", "unavailable", "unloaded"]
