"""What a user is told during a download, and when the Hub refuses it."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from shardstudio.checkpoints import Part
from shardstudio.checkpoints.hub.download import download
from shardstudio.checkpoints.hub.sources import hub_files
from shardstudio.errors import ModelError
from tests.mock_hub import TOKEN

REPO = "someone/model"
FILES = {"a.safetensors": b"a" * 1000, "b.safetensors": b"b" * 2000}


def progress(hub, files=FILES):
    hub.repos[REPO], reports = files, []
    part = Part("", source=hub_files(REPO, list(files)), files=tuple(files))
    download([part], lambda done, _: reports.append(done))
    return reports


def refusal(hub, status, sentence, code=""):
    hub.denied[REPO] = status, {"X-Error-Message": sentence, "X-Error-Code": code}
    with pytest.raises(ModelError) as raised:
        progress(hub)
    return str(raised.value)


@pytest.mark.parametrize(
    ("status", "code", "sentence", "remedy"),
    [
        (403, "", "Please enable access to public gated repositories.", "settings/tokens"),
        (403, "GatedRepo", "Your request is awaiting a review.", "Accept its licence"),
        (402, "", "You have exceeded your quota.", "settings/billing"),
        (403, "EgressLimitReached", "The egress limit is reached.", "settings/billing"),
    ],
)
def test_a_refusal_has_the_hubs_own_sentence(hub, status, code, sentence, remedy):
    message = refusal(hub, status, sentence, code)
    assert sentence in message
    assert remedy in message
    assert "connection" not in message


def test_the_hubs_sentence_is_short_plain_text_without_tokens(hub):
    Path(constants.HF_TOKEN_PATH).parent.mkdir(exist_ok=True)
    Path(constants.HF_TOKEN_PATH).write_text("a-mirrors-secret")
    message = refusal(hub, 403, f"<b>No</b>\x1b {TOKEN} or a-mirrors-secret. " + "word " * 500)
    assert '"No [token] or [token]. word' in message
    assert len(message) < 500


def test_xet_progress_only_goes_forward(hub, monkeypatch):
    over_http = file_download.http_get

    def as_xet(url, file, *, expected_size, tqdm_class, **options):
        """The client's own reporter. Bytes are written late, and more come than the file has."""
        with XetDownloadProgressReporter(
            reconstruction_desc="", total=expected_size, log_level=0, tqdm_class=tqdm_class
        ) as reporter:
            for received, written in [(0.5, 0), (0.6, 0.1), (0.9, 0.3), (1.2, 0.8), (1.2, 1)]:
                state = SimpleNamespace(
                    total_bytes=expected_size,
                    total_bytes_completed=int(written * expected_size),
                    total_transfer_bytes_completed=int(received * expected_size),
                    total_bytes_completion_rate=1,
                    total_transfer_bytes_completion_rate=1,
                )
                reporter.update_progress(state)
        over_http(url, file, expected_size=expected_size, **options)

    monkeypatch.setattr(file_download, "http_get", as_xet)
    reports = progress(hub)
    assert reports == sorted(reports)
    assert sorted(set(reports)) == [0, 500, 600, 900, 1000, 2000, 2200, 2800, 3000]


def test_progress_holds_when_a_transfer_starts_over(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    hub.cut_once.add("b.safetensors")
    hub.ignores_ranges = True
    reports = progress(hub)
    assert reports == sorted(reports)
    assert reports[-1] == 3000
