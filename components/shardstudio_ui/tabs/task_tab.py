"""What the tabs that make pictures have in common: the layout, the shared options, and Generate."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr
from PIL import Image

from shardstudio.engine.intake.resolve import Chosen
from shardstudio.errors import BadInput, StudioError
from shardstudio.requests.batches import Batch
from shardstudio.requests.batches.sources import Many, batch_of
from shardstudio.requests.prompts import emphasis
from shardstudio.requests.prompts.prompt_lists import split_prompts
from shardstudio.requests.tasks import Request
from shardstudio_ui.queue_view import QueueView, Updates
from shardstudio_ui.studio import Form, Studio, is_owner, on
from shardstudio_ui.tabs.form import batch_fold, common_settings, examples
from shardstudio_ui.tabs.form.common_settings import VARIANT, rows_for, variant_field
from shardstudio_ui.tabs.form.generate_bar import GenerateBar, follow_offer, rendering_in
from shardstudio_ui.widgets import fold
from shardstudio_ui.widgets.fields import Fields
from shardstudio_ui.widgets.pictures import EMPTY, outline, picture_in
from shardstudio_ui.widgets.results import Results

# A restored request's pictures by slot. None is one that is no longer stored, so its box can only
# hold another. A slot is left out if the PNG does not say what it had.
Inputs = Mapping[str, Path | None]


class TaskTab(ABC):
    """``form`` has all of its widgets, by name. A subclass adds its own in ``_settings``."""

    task: ClassVar[type[Request]]
    title: ClassVar[str]
    names_its_model: ClassVar[bool] = True  # in its title
    prompt_label: ClassVar[str] = "Prompt"
    prompt_hint: ClassVar[str] = ""  # in place of its first example
    size_label: ClassVar[str] = "Size"
    advised: ClassVar[tuple[str, ...]] = ("steps", "guidance")  # choosing a model sets them
    boxes: ClassVar[tuple[str, ...]] = ()  # the keys of its picture boxes
    taken: ClassVar[tuple[str, ...]] = ()  # the keys that ``take`` may fill beside its inputs
    batch_uses: ClassVar[Mapping[str, str]]  # the pictures that many files may stand in for, by key
    # With and without the demo models: each example's prompt, and the name of its picture.
    examples: ClassVar[Mapping[bool, Mapping[str, str | None]]]

    def __init__(self, studio: Studio, queue: QueueView, frame: Any) -> None:
        """``frame`` is its gr.Tab."""
        self._studio, self.kind, self._frame = studio, self.task.kind, frame
        self._start = self._first_model()
        frame.label = self._title_for(self._start)
        self.form: Form = {"unused": gr.State(self._unused(self._start))}
        self._family = gr.State(self._start.stack.family.name)
        self.fields = Fields(self.task, self.form)
        # Parts of the layout, each with its option, and whether it shows while that is in use.
        self._dependent: list[tuple[Any, str, bool]] = []
        self._examples = self.examples[studio.settings.demo]
        self._lay_out()
        queue.add_tab(self.kind, self.results, self._bar.status, self._bar.cancel)
        queue.start_on(self._bar.generate.click, self.kind, self.form, self.batch)
        examples.run_on(self._tries, self._examples, self, queue)
        self._follow_the_model()
        self._wire()

    @abstractmethod
    def _settings(self) -> None:
        """Lays out the column of settings, below the prompt."""

    @abstractmethod
    def _stage(self) -> Results:
        """Lays out the large picture."""

    def _wire(self) -> None:  # noqa: B027
        """Binds the events that are the tab's own."""

    @property
    def inputs(self) -> Form:
        """The part of the form that holds its pictures."""
        return {key: self.form[key] for key in self.boxes}

    def take(self, path: Path, visitor: str) -> Form:
        """The values that make a picture its input."""
        return {self.boxes[0]: self._stored(path, visitor)}

    def example(self, name: str | None, visitor: str) -> Form:
        """The values of all its inputs for an example."""
        empty = {key: widget.value for key, widget in self.inputs.items()}
        return empty | (self.take(examples.file(name), visitor) if name else {})

    def restore(self, request: Any, inputs: Inputs, visitor: str, now: Form) -> Form:
        """The values that show a request, in place of ``now``."""
        prompt, loras = request.prompts[0], rows_for(request.loras)
        values = batch_fold.NO_BATCH | self.fields.shown(request)
        values |= common_settings.variant_value(request)
        # Emphasis stays on where it would make no difference to the picture.
        if "emphasis" in values and all(emphasis.literal(text) == text for text in request.texts):
            values["emphasis"] = True
        return values | {"prompt": prompt, "loras": loras}

    def updates(self, values: Form) -> Updates:
        return {self.form[key]: value for key, value in values.items() if key in self.form}

    @property
    def sizing(self) -> Form:
        """The part of the form that decides a job's memory and time."""
        return {key: self.form[key] for key in self._sizing_keys()}

    def sizing_fields(self, values: Form) -> dict[str, Any]:
        """From the values of ``sizing``. Outlines stand in for the pictures, so none is read."""
        pictures = {key: picture_in(values[key]) for key in self.boxes}
        outlines = {key: p and self._stand_in((p.width, p.height)) for key, p in pictures.items()}
        if values["files_use"] in outlines and batch_fold.files_in(values, "files"):
            outlines[values["files_use"]] = self._stand_in(None)
        fields = self._request_fields(values | outlines)
        if (values["prompt"] or "").strip():
            # Their tags and length count. What is past a job's limits does not.
            limits = self._studio.settings.limits
            prompts = _prompts(values)[: limits.max_count]
            fields["prompts"] = tuple(prompt[: limits.max_prompt] for prompt in prompts)
        return fields

    def batch(self, values: Form, visitor: str) -> Batch:
        values = self._with_files(values, visitor)
        fields = self._request_fields(values) | {"prompts": _prompts(values)}
        batch = batch_of(self.task, fields, batch_fold.sweeps_of(values))
        if values["files"] and not batch.sources:
            raise BadInput("This model takes no picture here. Clear the batch, or choose another.")
        return replace(batch, rendering=rendering_in(values))

    def _stand_in(self, size: tuple[int, int] | None) -> Image.Image | None:
        """For a picture of this size, or for a batch's files."""
        return outline(size or (1, 1))

    def _with_files(self, values: Form, visitor: str) -> Form:
        """With paths for its pictures. A batch's files take the place of one."""
        path_of = functools.partial(self._studio.pictures.path, visitor)
        paths: Form = {
            key: Many(map(path_of, batch_fold.files_in(values, key))) for key in ("files", "masks")
        }
        if paths["files"]:
            paths[values["files_use"]] = paths["files"]
        for key in self.boxes:
            if key not in paths:
                picture = picture_in(values[key])
                paths[key] = picture and path_of(picture)
        return values | paths

    def _request_fields(self, values: Form) -> dict[str, Any]:
        """A hidden option is left out."""
        fields = self._read(values)
        return {name: value for name, value in fields.items() if name not in values["unused"]}

    def _read(self, values: Form) -> dict[str, Any]:
        fields = self.fields.read(values) | variant_field(values)
        return fields | {"loras": common_settings.loras_in(values["loras"])}

    def _stored(self, path: Path | None, visitor: str) -> str:
        """As a picture box's value."""
        return self._studio.pictures.add(visitor, path).model_dump_json() if path else EMPTY

    def _sizing_keys(self) -> list[str]:
        models = ["model", VARIANT, *common_settings.PARTS, "base", "loras"]
        pictures = [*self.boxes, "files", "files_use"]
        return ["unused", "prompt", "prompt_list", "size", *self.advised, *models, *pictures]

    def _lay_out(self) -> None:
        with gr.Row(elem_classes="workspace", elem_id=f"{self.kind}-workspace"):
            with gr.Column(elem_classes="controls", min_width=0):
                with gr.Column(elem_classes="settings", min_width=0):
                    hint = self.prompt_hint or next(iter(self._examples))
                    self.form["prompt"] = gr.Textbox(
                        label=self.prompt_label, lines=2, placeholder=hint
                    )
                    self._settings()
                    self._more_settings()
                self._bar = GenerateBar(self._studio, self.kind, self.form)
                self.download = self._bar.download
            with gr.Column(elem_classes="stage", min_width=0):
                self.results = self._stage()

    def _model_size_and_seed(self) -> None:
        self.fields.model("model", self._studio, self.kind, "Model")
        self._terms = gr.HTML(
            _terms_html(self._start), elem_id=f"{self.kind}-terms", apply_default_css=False
        )
        self._variant = common_settings.ModelVariant(self._studio, self.kind, self.form)
        common_settings.size_and_seed(self._studio, self.kind, self.fields, self.size_label)

    def _steps_and_loras(self) -> None:
        common_settings.steps_and_guidance(self._studio, self.fields, self._start.request)
        self.form["loras"] = common_settings.lora_rows(self._studio, self.kind, self._family)

    def _negative_prompt_and_sampler(self) -> None:
        ending = " and sampler" if "sampler" in self.fields.options else ""
        with self._while_used("negative_prompt"), fold("Negative prompt", ending):
            hint = "It counts at a guidance above 1"
            self.fields.text("negative_prompt", "Negative prompt", placeholder=hint)
            if ending:
                self._sampler()

    def _sampler(self) -> None:
        with self._while_used("sampler"):
            info = "Reads (word:1.3), (word), [word] and BREAK, as Forge and ComfyUI do."
            self.fields.checkbox("emphasis", "Emphasis", info=info)
            self.fields.choice("sampler", gr.Dropdown, "Sampler", {})
            info = "As in Forge: 2 is SDXL's own, and 1 acts as 2."
            self.fields.slider("clip_skip", "Clip skip", info=info)

    def _more_settings(self) -> None:
        common_settings.model_parts(
            self._studio, self.kind, self.fields, self._family, self._while_used
        )
        batch_fold.lay_out(self._studio, self.task, self.form, self.fields, self.batch_uses)
        with gr.Row(elem_classes="examples"):
            self._tries = [gr.Button(f"Try: {prompt}", size="sm") for prompt in self._examples]

    def _unused(self, chosen: Chosen) -> tuple[str, ...]:
        """The options that the form hides for a model. A tab may add names of its own."""
        lacking = (name for name in common_settings.PARTS if name not in chosen.stack.networks)
        return *chosen.pipeline.unused_options, *lacking

    def _while_used(self, name: str, is_used: bool = True) -> Any:
        """A column that shows only while the model uses an option, or only while it does not."""
        unused = self._unused(self._start)
        column = gr.Column(elem_classes=_shown_if((name not in unused) == is_used), min_width=0)
        self._dependent.append((column, name, is_used))
        return column

    def _title_for(self, chosen: Chosen) -> str:
        model = chosen.pipeline.title(chosen.stack)
        return f"{self.title}: {model}" if self.names_its_model else self.title

    def _first_model(self) -> Chosen:
        """The one that the page opens with, which --offer may have made another than the usual."""
        engine = self._studio.engine
        for _, name in self._studio.choices(self.kind)[:1]:
            with contextlib.suppress(StudioError):
                return engine.recommended(self.kind, {"model": name}, owner=True)
        return engine.recommended(self.kind, {}, owner=True)

    def _chosen(self, values: Form, request: gr.Request, **more: Any) -> Chosen:
        fields = {name: values[name] or None for name in ("model", "base")} | more
        fields |= variant_field(values)
        return self._studio.engine.recommended(self.kind, fields, is_owner(request))

    def _suits(self, net: str, family: str, owner: bool) -> bool:
        """A name that the owner has typed may suit any."""
        listed = self._studio.engine.resolver.choices("controlnet", owner)
        return all(choice.suits(family) for choice in listed if choice.name == net)

    def _advice(self, values: Form, request: gr.Request) -> Updates:
        return self._as_advised(self._chosen(values, request))

    def _as_advised(self, chosen: Chosen) -> Updates:
        sliders = {self.fields[name]: getattr(chosen.request, name) for name in self.advised}
        return {slider: min(value, slider.maximum) for slider, value in sliders.items()}

    def _advise_on(self, trigger: Any) -> None:
        sliders = [self.fields[name] for name in self.advised]
        on([trigger], self._advice, self.sizing, sliders, trigger_mode="always_last")

    def _follow_the_model(self) -> None:
        def adapt(values: Form, request: gr.Request) -> Any:
            try:
                chosen = self._chosen(values, request)
                unused, family = self._unused(chosen), chosen.stack.family.name
                title, terms = self._title_for(chosen), _terms_html(chosen)
            except StudioError:  # the forecast says what is wrong with the model
                unused, family, title, terms = (), None, self.title, ""
            updates = {self.form["unused"]: unused, self._family: family, self._terms: terms}
            updates[self._frame] = gr.update(label=title)
            for column, name, is_used in self._dependent:
                updates[column] = gr.update(elem_classes=_shown_if((name not in unused) == is_used))
            return updates

        inputs = {name: self.form[name] for name in ("model", "base", VARIANT)}
        self._advise_on(self.fields.picked("model"))
        self._advise_on(self._variant.follow(self.fields.picked("model")))
        self._advise_on(follow_offer(self.download, self.form["model"]))
        self._bar.tags.follow(self.form["prompt"], self._family, self._bar.generate)
        triggers = [widget.change for widget in inputs.values()]
        columns = (column for column, _, _ in self._dependent)
        outputs = [self.form["unused"], self._family, self._terms, self._frame, *columns]
        on(triggers, adapt, inputs, outputs, trigger_mode="always_last")


def _shown_if(is_shown: bool) -> list[str]:
    """Classes, since the widgets of an invisible column would not exist in the browser."""
    return ["dependent"] if is_shown else ["dependent", "unused"]


def _terms_html(chosen: Chosen) -> str:
    terms = chosen.stack.family.terms
    return f'<p class="notice">{escape(terms)}</p>' if terms else ""


def _prompts(values: Form) -> tuple[str, ...]:
    prompt = values["prompt"] or ""
    return split_prompts(prompt) if values["prompt_list"] else (prompt,)
