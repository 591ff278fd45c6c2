"""Krea 2's job: drawing from text."""

from shardstudio.pipelines.drawing import FromText
from shardstudio.pipelines.guided import Guided


class KreaText(Guided, FromText):
    kinds = ("krea",)
    call = "shardstudio.families.krea.runtime:call"
    command = "krea"
    foreign_mark = r"^krea-?2$|qwen[\W_]?3[\W_]?vl[\W_]4b"
    unused_options = (*FromText.PICTURE_OPTIONS, *Guided.unused_options)


PIPELINES = (KreaText(),)
