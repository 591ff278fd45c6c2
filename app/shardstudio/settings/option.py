"""What follows from a setting's field: its flag, its variable, its help and its complaint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from shardstudio.settings.forms import Form

SERVE_ONLY = "serve only"  # marks a field whose flag the other commands lack


@dataclass(frozen=True)
class Option:
    name: str
    field: FieldInfo
    form: Form

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"SHARD_{self.name.upper()}"

    @property
    def serve_only(self) -> bool:
        return SERVE_ONLY in self.field.metadata

    @property
    def help(self) -> str:
        default = self.field.default
        plain = isinstance(default, str | int | float | Path) and self.form.metavar != "SIZE"
        if plain and default:
            return f"{self.field.description} (default: {default})"
        return str(self.field.description)

    def complaint(self, value: Any) -> str:
        """Secrets are not repeated. Nor are tables, as a misplaced line may have joined one."""
        remedy = f"Use {self.form.expected}{self._range()}."
        if not self.field.repr or not isinstance(value, str | int | float):
            return f"{self.name} is not valid. {remedy}"
        shown = str(value).lower() if isinstance(value, bool) else repr(value)
        return f"{self.name} {shown} is {'unknown' if self.form.choices else 'not valid'}. {remedy}"

    def _range(self) -> str:
        lows = [bound.ge for bound in self.field.metadata if hasattr(bound, "ge")]
        highs = [bound.le for bound in self.field.metadata if hasattr(bound, "le")]
        return f" from {lows[0]} to {highs[0]}" if lows and highs else ""


def options_of(group: Any) -> dict[str, Option]:
    """A pydantic dataclass's settings: those of its fields that have a form."""
    return {
        name: Option(name, field, form)
        for name, field in group.__pydantic_fields__.items()
        for form in field.metadata
        if isinstance(form, Form)
    }
