"""Widgets for the fields of a request. Their bounds, defaults and choices are the fields' own."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from shardstudio.requests.options import Option, Options
from shardstudio.requests.tasks import WEIGHT_SUFFIXES
from shardstudio_ui.server.gradio_patches import converted_by
from shardstudio_ui.studio import PRIVATE, Form, Studio, is_owner
from shardstudio_ui.widgets import hidden, in_browser, script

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
        low, high = bounds_of(option)
        value = option.default if value is None else value
        if most is not None:
            value = min(value, most)
            high = min(high, max(most, low + 1))  # Gradio refuses a slider with one value
        step = 1 if option.value_type is int else 0.05
        look = {"step": step, "info": _sentence(option), "min_width": 120, "buttons": []} | look
        return self.add(name, _unchecked(gr.Slider(low, high, value, label=label, **look)))

    def number(self, name: str, label: str, blank: int, **look: Any) -> Any:
        high = bounds_of(self.options[name])[1]
        widget = gr.Number(blank, label=label, precision=0, minimum=blank, maximum=high, **look)
        return self.add(name, _unchecked(widget), blank)

    def checkbox(self, name: str, label: str | None = None, **look: Any) -> Any:
        option = self.options[name]
        label = label or _sentence(option).rstrip(".")
        return self.add(name, gr.Checkbox(label=label, **{"value": option.default} | look))

    def text(self, name: str, label: str, **look: Any) -> Any:
        return self.add(name, gr.Textbox(self.options[name].default, label=label, **look))

    def choice(
        self, name: str, widget: Any, label: str, titles: Mapping[str, str], **look: Any
    ) -> Any:
        """``widget`` is gr.Radio or gr.Dropdown. Choices without a title come last, as they are."""
        option = self.options[name]
        values = dict.fromkeys([*(v for v in titles if v in option.choices), *option.choices])
        choices = [(titles.get(value, value), value) for value in values]
        return self.add(name, widget(choices, label=label, **{"value": option.default} | look))

    def model(self, name: str, studio: Studio, kind: str, label: str, **look: Any) -> Any:
        return self.add(name, model_list(studio, kind, label, **look))

    def picked(self, name: str) -> Any:
        """A trigger for when the user picks another value, and not when one is restored.

        A dropdown's own ``input`` also fires when it merely loses the focus.
        """
        if name not in self._picks:
            dropdown, count = self[name], hidden(0)
            in_browser([dropdown.focus], script("lists", "entered", dropdown._id), dropdown)
            counted = script("lists", "countPick", dropdown._id)
            in_browser([dropdown.input], counted, dropdown, count)
            self._picks[name] = count
        return self._picks[name].change

    def read(self, values: Form) -> dict[str, Any]:
        """The fields whose widgets are among ``values`` and are not blank."""
        fields = {}
        for name, blank in self._blanks.items():
            if (value := values.get(self.key(name))) not in (None, blank):
                is_typed = isinstance(value, str) and value.isdecimal()
                is_whole = self.options[name].value_type is int
                fields[name] = int(value) if is_typed and is_whole else value
        return fields

    def shown(self, holder: Options | None) -> Form:
        """The values that show a request, without its pictures. What it lacks is as at first."""
        values = {}
        for name in self._blanks:
            option, value = self.options[name], getattr(holder, name, None)
            if value and option.shown.parts:
                value = "x".join(map(str, value))
            if not option.is_picture:
                values[self.key(name)] = self[name].value if value is None else value
        return values


def model_list(
    studio: Studio,
    kind: str,
    label: str,
    *,
    family: Any = None,
    blank: str | None = None,
    single_files: bool = True,
    **look: Any,
) -> Any:
    """``blank`` names the empty choice. The owner may also type a Hub id or a path.

    ``family`` is the state that holds the family of the tab's model, which a part must suit.
    Without ``single_files``, it lists only folders and the catalog's models.
    """
    empty = [(blank, "")] if blank else []
    unlisted = () if single_files else WEIGHT_SUFFIXES

    def listing(owner: bool, family_name: str | None) -> list[tuple[str, str]]:
        every = studio.choices(kind, owner, family_name)
        return [(title, value) for title, value in every if not value.lower().endswith(unlisted)]

    choices = empty + listing(False, family and family.value)[:_BUILT_IN_CHOICES]
    look = {"value": choices[0][1] if choices else None} | look
    dropdown = gr.Dropdown(choices, label=label, allow_custom_value=True, **look)
    listed = gr.State(hash(tuple(choices)))

    def offer(request: gr.Request, before: int, family_name: str | None = None) -> Any:
        now = empty + listing(is_owner(request), family_name)
        if hash(tuple(now)) == before:
            return gr.skip()
        return gr.update(choices=now), hash(tuple(now))

    # When it is opened, since a folder may hold thousands of LoRAs, and may have changed.
    dropdown.focus(offer, [listed, family] if family else listed, [dropdown, listed], **PRIVATE)
    return dropdown


def bounds_of(option: Option) -> tuple[float, float]:
    assert option.bounds, f"{option.name} has no bounds"
    return option.bounds


def _sentence(option: Option) -> str:
    return f"{option.description[:1].upper()}{option.description[1:]}."


def _unchecked(widget: Any) -> Any:
    """Gradio's own refusal of a number would not say which one it is. The field's does."""
    return converted_by(lambda value: value, widget)


def keep_form(studio: Studio, blocks: Any, name: str, form: Form) -> None:
    """In the browser, over a reload and a restart. docs/formats.md has the format."""
    kept = {key: widget for key, widget in form.items() if not isinstance(widget, gr.State)}
    # The demo's models, sizes and steps would be wrong for real models.
    place = f"shardstudio.demo.form.{name}" if studio.settings.demo else f"shardstudio.form.{name}"
    widgets = list(kept.values())
    ids = {key: widget._id for key, widget in kept.items()}
    in_browser([blocks.load], script("kept-forms", "load", place, ids), widgets, widgets)
    for key, widget in kept.items():  # one by one, as reading them all would slow typing down
        in_browser([widget.change], script("kept-forms", "save", place, key), widget)
