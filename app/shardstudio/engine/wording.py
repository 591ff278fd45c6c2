"""Events and figures as text, the same on the command line and in the page."""

from shardstudio.events import TILES, Done, Progress, Queued
from shardstudio.store.jobs import JobRow
from shardstudio.units import seconds_text, transfer_text


def progress_text(event: Progress | Queued, pictures: int = 1) -> str:
    if isinstance(event, Queued):
        wait = "" if event.wait_seconds is None else f", about {seconds_text(event.wait_seconds)}"
        return f"Waiting: number {event.position} in the queue{wait}"
    text = event.stage
    if event.stage == "Downloading" and event.total:
        text += f": {transfer_text(event.done)} of {transfer_text(event.total)}"
    elif event.total and event.picture is None:
        text += f": {event.done / event.total:.0%}"
    elif event.stage == TILES:
        text = f"Tile {event.done + 1} of {event.total}"
    elif event.total:
        text = f"Step {event.done} of {event.total}"
    if pictures > 1 and event.picture is not None:
        text = f"Picture {event.picture + 1} of {pictures}. {text}"
    return text


def ending_text(job: JobRow) -> str:
    if job.state == "done":
        return f"Done in {seconds_text(job.seconds)}."
    return job.message or ("Cancelled. Finished pictures are kept." if job.made else "Cancelled.")


def counted(number: int, thing: str) -> str:
    return f"1 {thing}" if number == 1 else f"{number:,} {thing}s"


def download_text(size_bytes: int, free_bytes: int) -> str:
    if not size_bytes:
        return "Download: nothing."
    text = f"Download: {transfer_text(size_bytes)}; the disk has {transfer_text(free_bytes)} free."
    if size_bytes > free_bytes:
        text += " That is not enough: free some space, or point HF_HOME at a larger disk."
    return text


def timing_text(done: Done) -> str:
    phases = ", ".join(f"{name} {seconds_text(s)}" for name, s in done.phase_seconds.items())
    summed = f" Summed over the pictures: {phases}." if phases else ""
    return f"Done in {seconds_text(done.seconds)}.{summed}"
