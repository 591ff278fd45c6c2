"""Says why Delete or Remove has left an input picture."""

import gradio as gr

from shardstudio.store.erasing import Kept

_KEPT_BY_PAGE = (
    "A tab still has one of its pictures, which goes when you take it out. If Undo can bring it "
    "back, it goes after you close that page."
)
_KEPT_BY_JOB = (
    "Another job still uses one of its input pictures. To remove that too, delete that job's "
    "pictures, or press Remove beside it in the queue."
)


def say_what_stays(done: str, kept: Kept) -> None:
    if kept.by_job:
        gr.Info(f"{done} {_KEPT_BY_JOB}")
    elif kept.by_page:
        gr.Info(f"{done} {_KEPT_BY_PAGE}")
