"""What can be used for which task, and why the rest cannot."""

from dataclasses import dataclass

from huggingface_hub import is_offline_mode

from shardstudio import pipelines
from shardstudio.checkpoints import catalog
from shardstudio.checkpoints.hub.repos import offline_text
from shardstudio.checkpoints.hub.sources import cached_source
from shardstudio.checkpoints.library import Choice
from shardstudio.engine import plans
from shardstudio.engine.fleet import profiles
from shardstudio.engine.intake.downloads import download_for
from shardstudio.engine.intake.resolve import Resolver
from shardstudio.errors import BadInput
from shardstudio.planning import Host
from shardstudio.requests.tasks import DrawRequest

_NOT_A_DEMO = "It is offered only on real GPUs, without --demo."


@dataclass(frozen=True)
class Model:
    name: str
    title: str
    kind: str
    tasks: list[str]
    default_for: list[str]
    licence: str | None  # known for the catalog's
    download_bytes: int


@dataclass(frozen=True)
class Part:
    """What a job takes beside its model, such as a LoRA."""

    name: str
    title: str
    kinds: list[str]
    families: list[str]  # none if it serves them all, or if that is not known


@dataclass(frozen=True)
class Unusable:
    name: str
    reason: str


@dataclass(frozen=True)
class Inventory:
    models: list[Model]
    parts: list[Part]
    unusable: list[Unusable]


def tasks_of(choice: Choice) -> dict[str, str]:
    """By the word that users know it by."""
    able = (task for task in pipelines.tasks() if {*choice.kinds} & {*pipelines.kinds_of(task)})
    return {"draw" if task == DrawRequest.kind else task: task for task in able}


def inventory(resolver: Resolver, host: Host) -> Inventory:
    """The owner's. Nothing is downloaded, and whether a model fits is left to a plan."""
    library = resolver.library
    library.read_all()
    models, parts, reasons = [], [], library.unusable
    for choice in library.choices:
        try:
            if tasks_of(choice):
                models.append(_model(resolver, host, choice))
            else:
                parts.append(_part(choice))
        except BadInput as error:
            reasons[choice.name] = str(error)
    listed = {choice.name for choice in library.choices}
    unlisted = (e for e in catalog.CATALOG.values() if e.family and not e.demo)
    reasons |= {entry.name: _NOT_A_DEMO for entry in unlisted if entry.name not in listed}
    return Inventory(models, parts, [Unusable(*item) for item in reasons.items()])


def _part(choice: Choice) -> Part:
    """Raises BadInput if it is not here, and cannot be downloaded."""
    entry = catalog.find(choice.name)
    if entry and not entry.demo and is_offline_mode() and not cached_source(entry.repo):
        raise BadInput(f"It is not on this disk yet. {offline_text()}")
    return Part(choice.name, choice.title, [*choice.kinds], [*choice.families])


def _model(resolver: Resolver, host: Host, choice: Choice) -> Model:
    """Raises BadInput with the reason why a job would fail."""
    tasks = tasks_of(choice)
    first, values = next(iter(tasks.values())), dict[str, object](model=choice.name)
    if first == DrawRequest.kind:
        values["controls"] = []  # a ControlNet is a part, with a download of its own
    subject = plans.subject(resolver, first, values, typical=True)
    planner = profiles.planner(subject.stack, subject.work, host, resolver.settings.hardware)
    if (download := download_for(subject, planner, ())) and download.is_blocked:
        raise BadInput(download.text)
    entry = catalog.find(choice.name)
    return Model(
        choice.name,
        choice.title,
        subject.stack.kind,
        list(tasks),
        [word for word, task in tasks.items() if resolver.default(task, True) == choice.name],
        entry.licence if entry else None,
        plans.download_size(planner),
    )
