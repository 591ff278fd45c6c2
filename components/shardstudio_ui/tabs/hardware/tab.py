"""The Hardware tab: how the GPUs are used, and what each choice would give."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

import gradio as gr

from shardstudio import pipelines, system
from shardstudio.engine import plans
from shardstudio.engine.engine import require_owner
from shardstudio.engine.fleet import profiles
from shardstudio.engine.intake.resolve import Resolved
from shardstudio.errors import BadInput, StudioError
from shardstudio.planning import LINKS, PRESETS, Card, Plan, Planner, named_host
from shardstudio.planning.strategies import STRATEGIES, check_strategy
from shardstudio.settings import COMPONENT_LABELS, COMPONENTS, LABELS, Hardware
from shardstudio.settings.tab_choices import save_hardware
from shardstudio.units import GIB, MAX_BYTES, exact_text
from shardstudio_ui.queue_view import refusal_html
from shardstudio_ui.studio import PRIVATE, Form, Studio, is_owner, on, visitor_of
from shardstudio_ui.tabs.forecasts import Question, subject_of
from shardstudio_ui.tabs.hardware import outlook
from shardstudio_ui.widgets import hidden, in_browser

_COUNT_IF_OPEN = (
    '(n) => `${Number(n) + document.querySelector("#hardware-plan").checkVisibility()}`'
)
_REVEAL_LINE = (
    '() => { setTimeout(() => document.querySelector("#hardware-applied")'
    '.scrollIntoView({ block: "nearest" })); }'
)
_OWN = "This machine"
_COMMON_RIGS = ("2x3060", "2x3090", "2x4090", "4090,3060")
_AS_NAMED = ("strategy", "prefer", "dtype", "int8", "fp8", "compile", "via_host")
_ANYWHERE = -1
_SWITCHES = {
    "fp8": "Halves the denoiser's memory. Changes the picture.",
    "compile": "The first picture of each size is slow.",
    "via_host": "For GPUs whose direct copies go wrong.",
}


class HardwareTab:
    def __init__(self, studio: Studio, tab: Any, question: Any) -> None:
        """``question`` is the state that holds what the last tab asks to plan for."""
        self._studio, self._cards = studio, studio.engine.fleet.host.cards
        with gr.Row(elem_id="hardware"):
            with gr.Column(min_width=300, scale=2):
                self._form = form = _hardware_fields(self._cards, studio.engine.hardware)
                self.apply = gr.Button("Apply", variant="primary", elem_id="hardware-apply")
                line = gr.HTML(elem_id="hardware-applied")
            with gr.Column(min_width=300, scale=3):
                with gr.Row(elem_id="hardware-question"):
                    cards, typed = _cards_field(), _typed_fields()
                lists = {"assume": cards} | _fields_for_other_cards(cards)
                plan = gr.HTML(elem_id="hardware-plan")
        changes = [component.change for component in form.values()]
        on([tab.select], self._current, {}, [*form.values(), self.apply])
        asking = [tab.select, *changes, *(component.change for component in lists.values())]
        asking += [event for box in typed.values() for event in (box.submit, box.blur)]
        # The last tab's question may arrive after this tab has opened. Closed, it plans nothing.
        late = hidden(0)
        in_browser([question.change], _COUNT_IF_OPEN, late, late)
        asking.append(late.change)
        inputs = form | lists | typed | {"question": question}
        on(asking, self._outlook, inputs, plan, trigger_mode="always_last")

        # Cleared in the browser, and only by the user, so that no late answer wipes a newer line.
        edits = [component.input for component in form.values()]
        gr.on([tab.select, *edits], None, None, line, js="() => ''", **PRIVATE)
        sent = gr.State()
        self.applied = on(
            [self.apply.click], self._apply, form | {"question": question}, [line, sent]
        )
        self.applied.then(None, js=_REVEAL_LINE)
        on([self.applied.then], _cleared_if_changed, form | {"sent": sent}, line)

    def _hardware(self, values: Form) -> Hardware:
        return _hardware_in(self._cards, values, self._studio.settings.hardware.reserve)

    def _current(self, _: Form, request: gr.Request) -> dict[Any, Any]:
        values = _values_of(self._cards, self._studio.engine.hardware)
        owner = is_owner(request)
        label = "Apply" if owner else "Only the owner can apply these"
        updates = {self._form[name]: value for name, value in values.items()}
        return updates | {self.apply: gr.update(value=label, interactive=owner)}

    def _apply(self, values: Form, request: gr.Request) -> tuple[str, Form]:
        question = values.pop("question")
        try:
            require_owner(visitor_of(request), "change the hardware settings")
            hardware = self._hardware(values)
            check_some_job_runs(self._studio, hardware, question)
            self._studio.engine.set_hardware(hardware, visitor_of(request))
        except StudioError as error:
            return refusal_html(f"Nothing was changed. {error}"), values
        text, look = "Applied. The next job uses these settings.", "status done"
        try:
            text += f" {save_hardware(self._studio.settings, hardware)}"
        except StudioError as error:
            text, look = f"{text} A restart forgets them: {error}", "notice"
        return f'<div class="{look}" role="status">{escape(text)}</div>', values

    def _outlook(self, values: Form, request: gr.Request) -> str:
        studio, own = self._studio, _is_own(values["assume"])
        try:
            typed = outlook.typed_fields(values["size"], values["steps"])
            subject = outlook.subject(
                studio, values["question"], typed, owner=is_owner(request), own_cards=own
            )
            if own:
                planner = studio.engine.planner(subject, self._hardware(values))
            else:
                planner = self._planner_for_other_cards(subject, values)
        except StudioError as error:
            return refusal_html(str(error))
        return outlook.plan_html(planner, outlook.job_text(studio.engine, subject))

    def _planner_for_other_cards(self, subject: Resolved, values: Form) -> Planner:
        """For one picture, as `plan` is. The engine's own planner assumes a full queue."""
        settings = self._studio.settings
        chosen = _for_any_cards(values) | {"strategy": values["other_strategy"]}
        reserve = None if settings.virtual_gpus else settings.hardware.reserve
        host = named_host(values["assume"], values["link"], system.name())
        return profiles.planner(
            subject.stack, subject.work, host, Hardware(**chosen, reserve=reserve)
        )


def _cleared_if_changed(values: Form, _: gr.Request) -> Any:
    """A field may have changed while Apply was on its way."""
    return gr.skip() if values.pop("sent") == values else ""


def _typed_fields() -> Form:
    look: Form = {"info": "Or as in the last tab.", "max_lines": 1, "min_width": 140}
    return {
        "size": gr.Textbox(label=outlook.SIZE_LABEL, placeholder="WIDTHxHEIGHT", **look),
        "steps": gr.Textbox(label=outlook.STEPS_LABEL, **look),
    }


def _cards_field() -> Any:
    return gr.Dropdown(
        [_OWN, *_COMMON_RIGS, *PRESETS],
        value=_OWN,
        label="Plan for",
        allow_custom_value=True,
        elem_id="hardware-assume",
        elem_classes="takes-typed",
        info="Or type cards, such as 4090,3060 or 2x24GiB.",
        min_width=280,
        scale=2,
    )


def _fields_for_other_cards(cards: Any) -> Form:
    with gr.Row(visible=False) as others:
        link = gr.Dropdown(
            [("Usual", ""), *((link.title, name) for name, link in LINKS.items())],
            value="",
            label="Link",
            elem_id="hardware-link",
            info="Between those cards.",
            min_width=140,
        )
        strategy = gr.Dropdown(
            ["auto", *STRATEGIES],
            value="auto",
            label="Planned strategy",
            info="This machine's strategy, GPUs, caps and pins do not carry over.",
            min_width=140,
            scale=2,
        )
    on(
        [cards.change],
        lambda values, _: gr.update(visible=not _is_own(values["cards"])),
        {"cards": cards},
        others,
        trigger_mode="always_last",
    )
    return {"link": link, "other_strategy": strategy}


def _is_own(cards: str | None) -> bool:
    return cards in (_OWN, "", None)


def check_some_job_runs(studio: Studio, hardware: Hardware, question: Question) -> None:
    """The last tab's job may be at fault itself, so each task's usual job gets a try too."""
    engine = studio.engine
    check_strategy(engine.fleet.host, hardware)
    refusals = []
    for subject in _subjects(studio, question):
        outcome = plans.outcome(engine.planner(subject, hardware))
        if isinstance(outcome, Plan):
            return
        refusals.append((subject, outcome))
    # If nothing runs without these settings either, they are not the cause.
    plain = Hardware(gpus=hardware.gpus, reserve=hardware.reserve)
    for subject, reason in refusals:
        if isinstance(plans.outcome(engine.planner(subject, plain)), Plan):
            raise BadInput(f"No job could run with these settings. {reason}")


def _subjects(studio: Studio, question: Question) -> Iterator[Resolved]:
    for asked in (question, *(Question(task, {}) for task in pipelines.tasks())):
        try:
            yield subject_of(studio, asked, owner=True)
        except StudioError:  # the forecast says what is wrong with that job
            continue


def _hardware_fields(cards: Sequence[Card], hardware: Hardware) -> Form:
    now, gpus = _values_of(cards, hardware), [(f"GPU {card.index}", card.index) for card in cards]

    def named(name: str) -> Form:
        return {"value": now[name], "label": LABELS[name], "elem_id": f"hardware-{name}"}

    wishes = [("One picture soonest", "latency"), ("Most pictures", "throughput")]
    form: Form = {
        "gpus": gr.CheckboxGroup(gpus, **named("gpus")),
        "strategy": gr.Radio(["auto", *STRATEGIES], **named("strategy")),
        "prefer": gr.Radio(wishes, **named("prefer")),
        "int8": gr.Radio(
            [("Exact", False), ("Fast (int8)", True)],
            info="Fast rounds the weights to half their size. It changes the picture a little.",
            **named("int8") | {"label": "Arithmetic"},
        ),
        "dtype": gr.Dropdown(list(Hardware.options()["dtype"].choices), **named("dtype")),
    }
    # The bounds are checked later, since Gradio's own complaint does not name the field.
    with gr.Accordion(LABELS["cap"], open=False):
        gr.HTML('<p class="hint">The most to use on each GPU. 0 is no cap.</p>')
        with gr.Row():
            for label, index in gpus:
                key = f"cap_{index}"
                form[key] = gr.Number(now[key], label=f"{label} (GiB)", min_width=150)
    with gr.Accordion(LABELS["pin"], open=False), gr.Row():
        for name in COMPONENTS:
            form[f"pin_{name}"] = gr.Dropdown(
                [("Anywhere", _ANYWHERE), *gpus],
                value=now[f"pin_{name}"],
                label=COMPONENT_LABELS[name],
                min_width=150,
            )
    with gr.Accordion("Switches", open=False):
        form |= {name: gr.Checkbox(info=info, **named(name)) for name, info in _SWITCHES.items()}
        form["block_cache"] = gr.Number(
            step=0.01,
            info="Flux only; 0 is off, try 0.1. Changes the picture.",
            **named("block_cache"),
        )
    return form


def _values_of(cards: Sequence[Card], hardware: Hardware) -> Form:
    values = {name: getattr(hardware, name) for name in (*_AS_NAMED, "block_cache")}
    values["gpus"] = list(hardware.gpus or (card.index for card in cards))
    for card in cards:  # a cap is kept in whole bytes, and its shortest form is what was typed
        text = exact_text(hardware.cap.get(card.index, 0))
        values[f"cap_{card.index}"] = float(text.removesuffix("GiB"))
    return values | {f"pin_{name}": hardware.pin.get(name, _ANYWHERE) for name in COMPONENTS}


def _hardware_in(cards: Sequence[Card], values: Form, reserve: int | None) -> Hardware:
    caps = {card.index: _cap_bytes(card, values[f"cap_{card.index}"] or 0) for card in cards}
    pins = {name: values[f"pin_{name}"] for name in COMPONENTS}
    return Hardware(
        **_for_any_cards(values),
        reserve=reserve,
        gpus=None if len(values["gpus"]) == len(cards) else tuple(sorted(values["gpus"])),
        cap={index: size_bytes for index, size_bytes in caps.items() if size_bytes},
        pin={name: index for name, index in pins.items() if index not in (_ANYWHERE, None)},
    )


def _for_any_cards(values: Form) -> Form:
    """The settings that name no card."""
    if not 0 <= (threshold := values["block_cache"] or 0) <= 1:
        raise BadInput(f"{LABELS['block_cache']} is {threshold:g}. Use a number from 0 to 1.")
    return {name: values[name] for name in _AS_NAMED} | {"block_cache": float(threshold)}


def _cap_bytes(card: Card, gib: float) -> int:
    if not 0 <= gib * GIB <= MAX_BYTES:
        raise BadInput(
            f'GPU {card.index} has {gib:g} GiB in "{LABELS["cap"]}". Use a number from 0, which '
            f"is no cap, to {MAX_BYTES // GIB}."
        )
    return int(gib * GIB)
