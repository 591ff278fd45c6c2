"""A row for each LoRA in use, and the list that adds one."""

import json
from collections.abc import Sequence
from typing import Any

from shardstudio.requests.tasks import Lora
from shardstudio_ui.studio import Form, Studio
from shardstudio_ui.widgets import widget
from shardstudio_ui.widgets.fields import bounds_of, model_list
from shardstudio_ui.widgets.pictures import parsed


def lora_rows(studio: Studio, kind: str, family: Any) -> Any:
    """Returns the widget that holds the rows."""
    name = f"{kind}-add-lora"
    look: Form = {"value": None, "elem_id": name, "interactive": True}  # though no event reads it
    adding = model_list(studio, "lora", "Add a LoRA", family=family, **look)
    low, high = bounds_of(Lora.options()["weight"])
    return widget(
        "lora-rows", f"{kind}-loras", [], low=low, high=high, list=name, listId=adding._id
    )


def loras_in(value: Any) -> list[dict[str, Any]]:
    """The request checks their fields."""
    return parsed(list[dict[str, Any]], value, "A LoRA")


def rows_for(loras: Sequence[Lora]) -> str:
    return json.dumps([{"source": lora.source, "weight": lora.weight} for lora in loras])
