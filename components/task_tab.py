"""What the tabs that make pictures have in common: the options of every task, and their wiring."""

import contextlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr

from app.batches import Batch
from app.batches.sources import batch_of
from app.engine.resolve import Chosen
from app.errors import BadInput, StudioError
from app.prompt_lists import split_prompts
from app.requests import WEIGHT_SUFFIXES, Lora, Request
from app.settings import ASSETS
from components import batch_fold
from components.fields import Fields
from components.pictures import for_a_box
from components.queue_view import QueueView, Updates
from components.results import Results
from components.studio import PRIVATE, Form, Studio, explained, is_owner, on, visitor_of

LORA_SLOTS = 4
_SIZES = ("1024x1024", "1216x832", "832x1216", "1344x768", "768x1344", "768x768", "512x512")
_DEMO_SIZES = ("64x64", "128x128")
_PARTS = {
    "vae": "VAE",
    "text_encoder": "Text encoder (CLIP-L, Qwen3)",
    "text_encoder_2": "Second text encoder (T5, CLIP-G)",
}


class TaskTab(ABC):
    """A subclass lays its widgets out in ``_lay_out``. ``form`` has them all, by name."""

    task: ClassVar[type[Request]]
    title: ClassVar[str]
    advised: ClassVar[tuple[str, ...]] = ("steps", "guidance")  # choosing a model sets them
    batch_uses: ClassVar[Mapping[str, str]]  # the boxes that many files may stand in for, by key
    results: Results

    def __init__(self, studio: Studio, queue: QueueView) -> None:
        self._studio, self._queue, self.kind = studio, queue, self.task.kind
        self._start = self._first_model()
        self.form: Form = {"unused": gr.State(self._start.pipeline.unused_options)}
        self._family = gr.State(self._start.stack.family.name)
        self.fields = Fields(self.task, self.form)
        self._loras = [Fields(Lora, self.form, f"lora_{slot}_") for slot in range(LORA_SLOTS)]
        # A widget in a closed fold reports no change, so whoever fills the tab changes this.
        self.filled = gr.State(None)
        # Parts of the layout, each with its option, and whether it shows while that is in use.
        self._dependent: list[tuple[Any, str, bool]] = []
        self._lay_out()
        queue.add_tab(self.kind, self.results, self._cancel)
        self._follow_the_model()
        self._wire()

    @abstractmethod
    def _lay_out(self) -> None: ...

    @abstractmethod
    def _wire(self) -> None:
        """Binds Generate, the examples, and whatever else is the tab's own."""

    @property
    @abstractmethod
    def inputs(self) -> list[Any]:
        """The components that hold its pictures."""

    @abstractmethod
    def _taken(self, path: Path, request: gr.Request) -> Updates: ...

    @abstractmethod
    def _with_inputs(self, inputs: Mapping[str, Path], caller: gr.Request) -> Updates:
        """Puts a restored request's pictures, by slot, back in their places."""

    def take(self, path: Path, request: gr.Request) -> Updates:
        """Uses a picture as the input. The updates are for ``inputs`` and ``filled``."""
        return self._taken(path, request) | {self.filled: uuid.uuid4()}

    def restore(self, request: Any, inputs: Mapping[str, Path], caller: gr.Request) -> Updates:
        """The updates are for ``form``, ``inputs`` and ``filled``."""
        values = batch_fold.NO_BATCH | self._shown(request)
        updates = {self.form[key]: value for key, value in values.items() if key in self.form}
        return updates | self._with_inputs(inputs, caller) | {self.filled: uuid.uuid4()}

    @property
    def sizing(self) -> Form:
        """The part of the form that decides a job's memory and time."""
        return {key: self.form[key] for key in self._sizing_keys()}

    def request_fields(self, values: Form) -> dict[str, Any]:
        """From the values of the form, or of ``sizing``. A hidden option is left out."""
        fields = self._read(values)
        return {name: value for name, value in fields.items() if name not in values["unused"]}

    def sizing_prompts(self, values: Form) -> dict[str, tuple[str, ...]]:
        """Their tags and length count for a forecast. What is past a job's limits does not."""
        if not (values["prompt"] or "").strip():
            return {}
        limits = self._studio.settings.limits
        prompts = _prompts(values)[: limits.max_count]
        return {"prompts": tuple(prompt[: limits.max_prompt] for prompt in prompts)}

    def _read(self, values: Form) -> dict[str, Any]:
        loras = [slot.read(values) for slot in self._loras]
        return self.fields.read(values) | {"loras": [lora for lora in loras if "source" in lora]}

    def _batch(self, values: Form) -> Batch:
        fields = self.request_fields(batch_fold.with_files(values)) | {"prompts": _prompts(values)}
        batch = batch_of(self.task, fields, batch_fold.sweeps_of(values))
        if values["files"] and not batch.sources:
            raise BadInput("This model takes no picture here. Clear the batch, or choose another.")
        return batch

    def _shown(self, request: Any) -> Form:
        loras = list(request.loras)
        if len(loras) > LORA_SLOTS:  # the rest become tags, which cannot name a Hub id
            loras.sort(key=lambda lora: lora.source.lower().endswith(WEIGHT_SUFFIXES))
        tags = (f"<lora:{lora.source}:{lora.weight}>" for lora in loras[LORA_SLOTS:])
        prompt = " ".join([request.prompts[0], *tags])
        values = self.fields.shown(request) | {"prompt": prompt, "prompt_list": False}
        for slot, lora in zip(self._loras, [*loras, *[None] * LORA_SLOTS], strict=False):
            values |= slot.shown(lora)
        return values

    def _sizing_keys(self) -> list[str]:
        loras = [slot.key("source") for slot in self._loras]
        models = ["model", *_PARTS, "base", *loras]
        return ["unused", "prompt", "prompt_list", "size", *self.advised, *models]

    def _prompt(self, label: str, placeholder: str) -> None:
        self.form["prompt"] = gr.Textbox(label=label, lines=2, placeholder=placeholder)

    def _buttons(self, example_prompts: Sequence[str]) -> None:
        self._batch_notice = (
            gr.HTML(elem_id=f"{self.kind}-batch", visible=False),
            gr.Button("Clear the batch", size="sm", visible=False),
        )
        with gr.Row(elem_classes="actions"):
            self._generate = gr.Button(
                "Generate",
                variant="primary",
                scale=3,
                min_width=120,
                elem_id=f"{self.kind}-generate",
            )
            self._cancel = gr.Button("Cancel", scale=1, min_width=90, elem_id=f"{self.kind}-cancel")
        with gr.Row(elem_classes="examples"):
            self._tries = [gr.Button(f"Try: {prompt}", size="sm") for prompt in example_prompts]

    def _while_used(self, name: str, is_used: bool = True) -> Any:
        """A column that shows only while the model uses an option, or only while it does not."""
        unused = self._start.pipeline.unused_options
        column = gr.Column(visible=(name not in unused) == is_used, min_width=0)
        self._dependent.append((column, name, is_used))
        return column

    def _sampling(self) -> None:
        fields, settings, advice = self.fields, self._studio.settings, self._start.request
        size = gr.Dropdown(
            [("Automatic", ""), *(_DEMO_SIZES if settings.demo else _SIZES)],
            value="",
            label="Size",
            info="Automatic follows the picture's shape. You may type WIDTHxHEIGHT.",
            allow_custom_value=True,
        )
        fields.add("size", size)
        fields.slider("steps", "Steps", advice.steps, most=settings.limits.max_steps)
        fields.slider("guidance", "Guidance", advice.guidance, step=0.1)
        fields.number("seed", "Seed", -1, info="-1 draws one.")

    def _model_fold(self) -> None:
        fields, studio = self.fields, self._studio
        with gr.Accordion("Model and LoRAs", open=False):
            fields.model("model", studio, self.kind, "Model")
            for name, label in _PARTS.items():
                fields.model(name, studio, name, label, self._family, blank="The model's own")
            info = "Supplies what a single-file model lacks."
            fields.model(
                "base", studio, self.kind, "Base", blank="Automatic", info=info, single_files=False
            )
            look = {"blank": "None", "min_width": 130}
            for number, slot in enumerate(self._loras, 1):
                with gr.Row():
                    slot.model("source", studio, "lora", f"LoRA {number}", self._family, **look)
                    slot.slider("weight", f"Weight {number}", info=None, min_width=130)

    def _batch_fold(self) -> None:
        settings = self._studio.settings
        most, _ = settings.count_limit(owner=not settings.shared)
        batch_fold.lay_out(self.task, self.form, self.fields, most, self.batch_uses)
        batch_fold.announce(self.form, self.filled, *self._batch_notice)

    def _start_on(self, trigger: Any, **overrides: Any) -> None:
        self._queue.start_on(trigger, self.kind, self.form, lambda v: self._batch(v | overrides))

    def _try(self, button: Any, prompt: str, pictures: Callable[[gr.Request], Updates]) -> Any:
        """Returns the trigger for when the example is in the tab."""

        def fill(request: gr.Request) -> Updates:
            cleared = dict.fromkeys(self.inputs)
            with explained():
                return cleared | pictures(request) | {self.form["prompt"]: prompt}

        return button.click(fill, None, [*self.inputs, self.form["prompt"]], **PRIVATE).success

    def _try_picture(self, button: Any, prompt: str, file: str | None) -> None:
        def pictures(request: gr.Request) -> Updates:
            return self._taken(ASSETS / "examples" / file, request) if file else {}

        self._start_on(self._try(button, prompt, pictures), **batch_fold.NO_BATCH)

    def _published(self, path: Path, request: gr.Request) -> str:
        return for_a_box(self._studio, visitor_of(request), path)

    def _first_model(self) -> Chosen:
        """The one that the page opens with, which --offer may have made another than the usual."""
        engine = self._studio.engine
        for _, name in self._studio.choices(self.kind)[:1]:
            with contextlib.suppress(StudioError):
                return engine.recommended(self.kind, {"model": name}, owner=True)
        return engine.recommended(self.kind, {}, owner=True)

    def _chosen(self, values: Form, request: gr.Request, **more: Any) -> Chosen:
        fields = {name: values[name] or None for name in ("model", "base")} | more
        return self._studio.engine.recommended(self.kind, fields, is_owner(request))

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
                unused, family = chosen.pipeline.unused_options, chosen.stack.family.name
            except StudioError:  # the forecast says what is wrong with the model
                unused, family = (), None
            return {self.form["unused"]: unused, self._family: family} | {
                column: gr.update(visible=(name not in unused) == is_used)
                for column, name, is_used in self._dependent
            }

        inputs = {name: self.form[name] for name in ("model", "base")}
        self._advise_on(self.fields.picked("model"))
        triggers = [self.form["model"].change, self.form["base"].change, self.filled.change]
        outputs = [self.form["unused"], self._family, *(column for column, _, _ in self._dependent)]
        on(triggers, adapt, inputs, outputs, trigger_mode="always_last")


def _prompts(values: Form) -> tuple[str, ...]:
    prompt = values["prompt"] or ""
    return split_prompts(prompt) if values["prompt_list"] else (prompt,)
