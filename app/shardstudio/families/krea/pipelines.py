"""Krea 2's job: drawing from text."""

from shardstudio.pipelines.drawing import FromText
from shardstudio.pipelines.guided import Guided


class KreaText(Guided, FromText):
    kinds = ("krea",)
    call = "shardstudio.families.krea.runtime:call"
    command = "krea"
    unused_options = (*FromText.PICTURE_OPTIONS, *Guided.unused_options)


PIPELINES = (KreaText(),)
