"""The Hardware tab: how the GPUs are used, and what each choice would give."""

from html import escape
from typing import Any

import gradio as gr

from app import catalog, pipelines
from app.checkpoints.download import free_disk_bytes
from app.engine import plans
from app.engine.wording import download_text
from app.errors import StudioError
from app.options import Option
from app.planning import LINKS, PRESETS, Plan, Planner, named_host, report
from app.planning.comparison import HEADINGS, Comparison
from app.planning.strategies import STRATEGIES
from app.settings import COMPONENTS, DTYPES, OPTIONS, Hardware, save_hardware
from app.units import GIB
from components import panel
from components.forecasts import Question, subject_of
from components.studio import PRIVATE, Form, Studio, is_owner, on, visitor_of

_OWN = "This machine"
_COMMON_RIGS = ("2x3060", "2x3090", "2x4090", "4090,3060")
_LINK_TITLES = {"pcie3": "PCIe 3, or 4 with 8 lanes", "pcie4": "PCIe 4", "nvlink": "NVLink"}
_AS_NAMED = ("strategy", "prefer", "dtype", "fp8", "compile", "via_host", "block_cache")


class HardwareTab:
    def __init__(self, studio: Studio, tab: Any, question: Any) -> None:
        """``question`` is the state that holds what the last tab asks to plan for."""
        self._studio, self._cards = studio, studio.engine.fleet.host.cards
        self._form: Form = {"question": question}
        with gr.Row():
            with gr.Column(min_width=300, scale=2):
                self._controls()
                self.apply = gr.Button("Apply", variant="primary", elem_id="hardware-apply")
                applied = gr.HTML(elem_id="hardware-applied")
            with gr.Column(min_width=300, scale=3):
                with gr.Row():
                    self._assumptions()
                outlook = gr.HTML(elem_id="hardware-plan")
        form = self._form
        chosen = [form[name] for name in self._values(studio.engine.hardware)]
        changes = [component.change for name, component in form.items() if name != "question"]
        on([tab.select], self._current, {}, [*chosen, self.apply])
        on([tab.select, *changes], self._outlook, form, outlook, trigger_mode="always_last")
        self.applied = on([self.apply.click], self._apply, form, applied)
        self.applied.failure(lambda: "", None, applied, **PRIVATE)

    def _assumptions(self) -> None:
        self._form["assume"] = gr.Dropdown(
            [_OWN, *_COMMON_RIGS, *PRESETS],
            value=_OWN,
            label="Plan for",
            allow_custom_value=True,
            elem_id="hardware-assume",
            info="Or type cards, such as 4090,3060 or 2x24GiB.",
            scale=2,
        )
        self._form["link"] = gr.Dropdown(
            [("Usual", ""), *((_LINK_TITLES[link], link) for link in LINKS)],
            value="",
            label="Link",
            elem_id="hardware-link",
            info="Between those cards.",
            interactive=False,
        )
        self._form["assume"].change(
            lambda cards: gr.update(interactive=not _is_own(cards)),
            self._form["assume"],
            self._form["link"],
            **PRIVATE,
        )

    def _controls(self) -> None:
        form, labelled = self._form, [(f"GPU {card.index}", card.index) for card in self._cards]
        now = self._values(self._studio.engine.hardware)
        form["gpus"] = gr.CheckboxGroup(labelled, value=now["gpus"], label="GPUs")
        form["strategy"] = gr.Radio(
            ["auto", *STRATEGIES],
            value=now["strategy"],
            label="Strategy",
            elem_id="hardware-strategy",
        )
        wishes = [("One picture soonest", "latency"), ("Most pictures", "throughput")]
        form["prefer"] = gr.Radio(wishes, value=now["prefer"], label="auto aims for")
        form["dtype"] = gr.Dropdown(list(DTYPES), value=now["dtype"], label="Precision")
        with gr.Accordion("Memory caps", open=False), gr.Row():
            for label, index in labelled:
                form[f"cap_{index}"] = gr.Number(
                    now[f"cap_{index}"], label=f"{label} (GiB; 0 is none)", minimum=0, min_width=130
                )
        with gr.Accordion("Pin a component", open=False), gr.Row():
            for name in COMPONENTS:
                form[f"pin_{name}"] = gr.Dropdown(
                    [("Anywhere", -1), *labelled],
                    value=now[f"pin_{name}"],
                    label=name,
                    min_width=130,
                )
        with gr.Accordion("Switches", open=False):
            form["fp8"] = gr.Checkbox(
                now["fp8"],
                label="Store the denoiser in fp8",
                info="Half the memory. Changes the picture.",
            )
            form["compile"] = gr.Checkbox(
                now["compile"],
                label="Compile the blocks",
                info="The first picture of each size is slow.",
            )
            form["via_host"] = gr.Checkbox(
                now["via_host"], label="Copy between GPUs through host memory"
            )
            form["block_cache"] = gr.Slider(
                *Option("block_cache", OPTIONS["block_cache"].field).bounds or (),
                now["block_cache"],
                step=0.01,
                label="First-block caching",
                info="Flux only; 0 is off, try 0.1. Changes the picture.",
            )

    def _values(self, hardware: Hardware) -> Form:
        values = {name: getattr(hardware, name) for name in _AS_NAMED}
        values["gpus"] = list(hardware.gpus or (card.index for card in self._cards))
        for card in self._cards:  # rounded, since a cap is kept in whole bytes
            values[f"cap_{card.index}"] = round(hardware.cap.get(card.index, 0) / GIB, 6)
        return values | {f"pin_{name}": hardware.pin.get(name, -1) for name in COMPONENTS}

    def _hardware(self, values: Form, own_cards: bool = True) -> Hardware:
        shared: Form = {name: values[name] for name in _AS_NAMED} | {
            "reserve": self._studio.settings.hardware.reserve
        }
        if not own_cards:
            shared["reserve"] = None  # the default for real cards
            return Hardware(**shared)
        caps = {card.index: values[f"cap_{card.index}"] for card in self._cards}
        return Hardware(
            **shared,
            gpus=None if len(values["gpus"]) == len(self._cards) else tuple(sorted(values["gpus"])),
            cap={index: int(gib * GIB) for index, gib in caps.items() if gib},
            pin={name: values[f"pin_{name}"] for name in COMPONENTS if values[f"pin_{name}"] != -1},
        )

    def _current(self, _: Form, request: gr.Request) -> dict[Any, Any]:
        updates = {
            self._form[name]: value
            for name, value in self._values(self._studio.engine.hardware).items()
        }
        owner = is_owner(request)
        label = "Apply" if owner else "Only the owner can apply these"
        return updates | {self.apply: gr.update(value=label, interactive=owner)}

    def _apply(self, values: Form, request: gr.Request) -> str:
        hardware = self._hardware(values)
        self._studio.engine.set_hardware(hardware, visitor_of(request))
        applied = "Applied. The next job uses these settings."
        try:
            kept = save_hardware(self._studio.settings, hardware)
        except StudioError as error:
            return f'<p class="notice">{applied} A restart forgets them: {escape(str(error))}</p>'
        return f'<p class="hint">{applied} {escape(kept)}</p>'

    def _outlook(self, values: Form, request: gr.Request) -> str:
        engine, own = self._studio.engine, _is_own(values["assume"])
        try:
            question, trusted = values["question"], is_owner(request)
            if self._studio.settings.demo and not own:  # nobody buys cards for the toy models
                question, trusted = _with_real_models(question), True
            subject = subject_of(self._studio, question, trusted)
            host = None if own else named_host(values["assume"], values["link"])
            planner = engine.planner(subject, self._hardware(values, own), host=host)
        except StudioError as error:
            return f'<div class="status failed">{escape(str(error))}</div>'
        model, work = engine.public_name(subject.selection.model), subject.work
        title = f"{escape(model)}, {work.width}x{work.height}, {work.steps} steps"
        comparison = Comparison(planner)
        return (
            f'<div class="outlook"><h3>{title}</h3>'
            f"{_plan_html(planner, comparison)}{_strategies_html(comparison)}</div>"
        )


def _is_own(cards: str | None) -> bool:
    return cards in (_OWN, "", None)


def _with_real_models(question: Question) -> Question:
    """The same pictures and number of controls, for the default models at their own size."""
    task, given = question
    options = pipelines.request_type(task).options()
    fields = {name: value for name, value in given.items() if options[name].is_picture}
    if "controls" in given:
        net = catalog.default("controlnet").name
        fields["controls"] = [{"image": c["image"], "controlnet": net} for c in given["controls"]]
    return Question(task, fields | {"model": catalog.default(*pipelines.kinds_of(task)).name})


def _plan_html(planner: Planner, comparison: Comparison) -> str:
    plan = plans.outcome(planner)
    if isinstance(plan, str):
        return f'<div class="status failed">{escape(plan)}</div>'
    cards = {card.index: card for card in planner.host.cards}
    bars = "".join(
        f'<div class="planned"><b>GPU {gpu.index}</b>'
        f" {escape(cards[gpu.index].name)}{panel.forecast_html(gpu, cards[gpu.index])}</div>"
        for gpu in plan.gpus
    )
    notes = "".join(f'<p class="notice">{escape(note)}</p>' for note in plan.notes)
    download = download_text(plans.download_size(planner), free_disk_bytes())
    modules = "".join(
        f"<tr><td>{escape(paths)}</td><td>{device}</td></tr>"
        for paths, device in report.runs(plan, planner.host)
    )
    return (
        f'<div class="status done">Fits, with <b>{plan.strategy}</b>. {escape(plan.reason)} '
        f"{escape(comparison.gain_text(plan))}</div>"
        f'{notes}{bars}<p class="hint">{report.host_text(plan.host)} {download}</p>'
        f"<table><tr><th>Modules</th><th>Device</th></tr>{modules}</table>{panel.cuts_html(plan)}"
    )


def _strategies_html(comparison: Comparison) -> str:
    def cells(outcome: Plan | str) -> str:
        if isinstance(outcome, str):
            return f'<td colspan="{len(HEADINGS)}" class="hint">{escape(outcome)}</td>'
        unbroken = (cell.replace(" s", "&nbsp;s") for cell in comparison.cells(outcome))
        return "".join(f"<td>{cell}</td>" for cell in unbroken)

    rows = "".join(
        f'<tr><td>{name}<p class="hint">{escape(STRATEGIES[name].summary)}</p></td>'
        f"{cells(outcome)}</tr>"
        for name, outcome in comparison.outcomes.items()
    )
    headings = "".join(f"<th>{h[0].upper()}{h[1:]}</th>" for h in ("strategy", *HEADINGS))
    return f'<table><tr>{headings}</tr>{rows}</table><p class="hint">{comparison.basis}</p>'
