"""Widgets for the fields of a request. Their bounds, defaults and choices are the fields' own."""

import uuid
from collections.abc import Mapping
from typing import Any

import gradio as gr

from app.options import Option, Options
from app.requests import WEIGHT_SUFFIXES
from components.preprocessing import converted_by
from components.studio import PRIVATE, Form, Studio, is_owner

_BUILT_IN_CHOICES = 40


class Fields:
    """Each method that makes a widget adds it to the layout that is open, and to ``form``."""

    def __init__(self, holder: type[Options], form: Form, prefix: str = "") -> None:
        self.options, self._form, self._prefix = holder.options(), form, prefix
        self._blanks: dict[str, Any] = {}  # by field: what its widget holds for "left out"
        self._picks: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self._form[self.key(name)]

    def key(self, name: str) -> str:
        """Its name in the form."""
        return self._prefix + name

    def add(self, name: str, widget: Any, blank: Any = "") -> Any:
        self._form[self.key(name)], self._blanks[name] = widget, blank
        return widget

    def slider(
        self, name: str, label: str, value: Any = None, *, most: int | None = None, **look: Any
    ) -> Any:
        """``value`` is for a field whose default depends on the model, ``most`` for a limit."""
        option = self.options[name]
        low, high = _bounds(option)
        value = option.default if value is None else value
        if most is not None:
            value = min(value, most)
            high = min(high, max(most, low + 1))  # Gradio refuses a slider with one value
        step = 1 if option.value_type is int else 0.05
        look = {"step": step, "info": _sentence(option)} | look
        return self.add(name, _unchecked(gr.Slider(low, high, value, label=label, **look)))

    def number(self, name: str, label: str, blank: int, **look: Any) -> Any:
        high = _bounds(self.options[name])[1]
        widget = gr.Number(blank, label=label, precision=0, minimum=blank, maximum=high, **look)
        return self.add(name, _unchecked(widget), blank)

    def numbers(self, name: str, label: str) -> None:
        """One for each part of the field. ``label`` has a place for the part's name."""
        option = self.options[name]
        low, high = _bounds(option)
        look = {"precision": 0, "minimum": low, "maximum": high, "min_width": 100}
        for part, value in zip(option.shown.parts, option.default, strict=True):
            widget = gr.Number(value, label=label.format(part.title()), **look)
            self._form[self.key(f"{name}_{part}")] = _unchecked(widget)

    def checkbox(self, name: str, label: str | None = None, **look: Any) -> Any:
        option = self.options[name]
        label = label or _sentence(option).rstrip(".")
        return self.add(name, gr.Checkbox(label=label, **{"value": option.default} | look))

    def text(self, name: str, label: str) -> Any:
        return self.add(name, gr.Textbox(self.options[name].default, label=label))

    def choice(
        self, name: str, widget: Any, label: str, titles: Mapping[str, str], **look: Any
    ) -> Any:
        """``widget`` is gr.Radio or gr.Dropdown. Choices without a title come last, as they are."""
        option = self.options[name]
        values = dict.fromkeys([*(v for v in titles if v in option.choices), *option.choices])
        choices = [(titles.get(value, value), value) for value in values]
        return self.add(name, widget(choices, label=label, **{"value": option.default} | look))

    def model(
        self, name: str, studio: Studio, kind: str, label: str, family: Any = None, **look: Any
    ) -> Any:
        """``blank`` names the empty choice. The owner may also type a Hub id or a path.

        ``family`` is the state that holds the family of the tab's model, which a part must suit.
        ``single_files=False`` lists only folders and the catalog's models.
        """
        empty = [(look.pop("blank"), "")] if "blank" in look else []
        hidden = () if look.pop("single_files", True) else WEIGHT_SUFFIXES

        def listing(owner: bool, family_name: str | None) -> list[tuple[str, str]]:
            every = studio.choices(kind, owner, family_name)
            return [(title, value) for title, value in every if not value.lower().endswith(hidden)]

        choices = empty + listing(False, family and family.value)[:_BUILT_IN_CHOICES]
        value = choices[0][1] if choices else None
        dropdown = gr.Dropdown(choices, value=value, label=label, allow_custom_value=True, **look)
        listed = gr.State(hash(tuple(choices)))

        def offer(request: gr.Request, before: int, family_name: str | None = None) -> Any:
            now = empty + listing(is_owner(request), family_name)
            if hash(tuple(now)) == before:
                return gr.skip()
            return gr.update(choices=now), hash(tuple(now))

        # When it is opened, since a folder may hold thousands of LoRAs, and may have changed.
        dropdown.focus(offer, [listed, family] if family else listed, [dropdown, listed], **PRIVATE)
        return self.add(name, dropdown)

    def picked(self, name: str) -> Any:
        """A trigger for when the user picks another value, and not when one is restored.

        A dropdown's own ``input`` also fires when it merely loses the focus.
        """
        if name not in self._picks:
            last = self._form[self.key(f"{name}_last")] = gr.State(self[name].value)
            self._picks[name] = gr.State(None)

            def note(value: Any, last_value: Any) -> Any:
                return gr.skip() if value == last_value else (value, uuid.uuid4())

            outputs = [last, self._picks[name]]
            self[name].input(
                note, [self[name], last], outputs, trigger_mode="always_last", **PRIVATE
            )
        return self._picks[name].change

    def read(self, values: Form) -> dict[str, Any]:
        """The fields whose widgets are among ``values`` and are not blank."""
        fields = {}
        for name, option in self.options.items():
            value = values.get(self.key(name))
            if name in self._blanks and value not in (None, self._blanks[name]):
                is_typed = option.value_type is int and isinstance(value, str) and value.isdecimal()
                fields[name] = int(value) if is_typed else value
            elif (parts := self._parts(option)) and parts[0] in values:
                pairs = zip(parts, option.default, strict=True)
                fields[name] = [default if values[k] is None else values[k] for k, default in pairs]
        return fields

    def shown(self, holder: Options | None) -> Form:
        """The values that show a request, without its pictures. What it lacks is as at first."""
        values = {}
        for name, option in self.options.items():
            value = getattr(holder, name, None)
            if name in self._blanks and not option.is_picture:
                if value and option.shown.parts:
                    value = "x".join(map(str, value))
                values[self.key(name)] = self[name].value if value is None else value
            elif parts := self._parts(option):
                values |= dict(zip(parts, value or option.default, strict=True))
        return values | {self.key(f"{name}_last"): values[self.key(name)] for name in self._picks}

    def _parts(self, option: Option) -> list[str]:
        keys = (self.key(f"{option.name}_{part}") for part in option.shown.parts)
        return [key for key in keys if key in self._form]


def _bounds(option: Option) -> tuple[float, float]:
    assert option.bounds, f"{option.name} has no bounds"
    return option.bounds


def _sentence(option: Option) -> str:
    return f"{option.description[:1].upper()}{option.description[1:]}."


def _unchecked(widget: Any) -> Any:
    """Gradio's own refusal of a number would not say which one it is. The field's does."""
    return converted_by(lambda value: value, widget)
