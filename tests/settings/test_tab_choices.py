import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from shardstudio import settings
from shardstudio.errors import StudioError
from shardstudio.planning import assumed
from shardstudio.settings import Hardware, sources
from shardstudio.settings.tab_choices import restore_hardware, save_hardware
from shardstudio.units import GIB

SAMPLE = Path(__file__).parents[1] / "stored/config-1.toml"
EVERYTHING = Hardware(
    gpus=(0, 2),
    strategy="tensor",
    prefer="throughput",
    dtype="float16",
    cap={0: int(7.3 * GIB), 2: 12 * GIB},
    pin={"vae": 2},
    fp8=True,
    compile=True,
    block_cache=0.12,
    via_host=True,
)


@pytest.fixture
def file():
    path = settings.default_config_file()
    path.parent.mkdir(exist_ok=True)
    return path


def start(cards=3, warn=pytest.fail, **flags):
    """The settings of a page that has just started."""
    return restore_hardware(sources.load(flags, {}), assumed([24 * GIB] * cards).selected, warn)


def test_choices_are_kept_over_a_restart_in_a_private_file():
    save_hardware(start(), EVERYTHING)
    assert start().hardware == EVERYTHING
    if os.name == "posix":  # on Windows the folder keeps others out
        assert settings.default_config_file().stat().st_mode & 0o077 == 0


def test_the_stored_sample_opens_whole_and_is_what_is_written(file):
    shutil.copy(SAMPLE, file)
    assert (start().hardware, start().limits.max_steps) == (EVERYTHING, 60)
    assert start(virtual_gpus="2").hardware == Hardware()
    written_by_hand = SAMPLE.read_text().partition("\n[hardware_tab]")[0]
    file.write_text(written_by_hand.replace("version = 1\n", ""))
    save_hardware(start(), EVERYTHING)
    save_hardware(start(virtual_gpus="3", strategy="stages"), Hardware())
    assert file.read_text() == SAMPLE.read_text()


def test_a_choice_that_is_put_back_leaves_the_file(file):
    save_hardware(start(), EVERYTHING)
    save_hardware(start(), Hardware(reserve=GIB))
    assert file.read_text().split() == ["version", "=", "1", "[hardware_tab]"]


@pytest.mark.parametrize(
    "text",
    [
        "gpus = [0, 1]\nfp8 = true\n[cap]\n0 = '1GiB'\n[pin]\nvae = 1",
        "fp8 = true\nhardware_tab = {compile = true}",
        "hardware_tab.compile = true\nport = 7931\nhardware_tab.fp8 = true",
        "hardware_tab.compile = true",
        "[hardware_tab.cap]\n0 = '1GiB'\n[pin]\nvae = 1\n[hardware_tab.pin]\nvae = 0",
        "[hardware_tab]\nfp8 = true\n[hardware_tab.cap]\n0 = '1GiB'",
    ],
)
@pytest.mark.parametrize("chosen", [Hardware(), Hardware(gpus=(0,)), EVERYTHING])
def test_the_tab_can_undo_whatever_was_written_by_hand(file, text, chosen):
    file.write_text(text)
    before = sources.load({}, {})
    save_hardware(start(), chosen)
    assert start().hardware == chosen
    assert replace(sources.load({}, {}), tab_choices=before.tab_choices) == before


def test_a_flag_wins_for_one_run_and_is_not_stored():
    save_hardware(start(), Hardware(dtype="float16"))
    page = start(dtype="float32", fp8="1")
    assert page.hardware == Hardware(dtype="float32", fp8=True)
    assert "--dtype" in save_hardware(page, replace(page.hardware, dtype="bfloat16"))
    assert start().hardware == Hardware(dtype="bfloat16")
    assert "--" not in save_hardware(page, replace(page.hardware, compile=True))
    assert start().hardware == Hardware(dtype="float16", compile=True)


def test_real_and_virtual_gpus_keep_their_own_choices():
    save_hardware(start(), EVERYTHING)
    save_hardware(start(2, virtual_gpus="2"), Hardware(cap={0: 2**20}))
    assert start(2, virtual_gpus="2").hardware == Hardware(cap={0: 2**20})
    assert start().hardware == EVERYTHING


def test_a_card_that_is_gone_costs_only_the_choices_that_name_it(file):
    save_hardware(start(), Hardware(gpus=(0, 2), cap={0: GIB}, pin={"vae": 2}, fp8=True))
    warnings = []
    page = start(2, warnings.append)
    assert page.hardware == Hardware(cap={0: GIB}, fp8=True)
    assert ["GPU 2" in warning and str(file) in warning for warning in warnings] == [True]
    assert start(3).hardware.gpus == (0, 2)  # the card has come back
    save_hardware(page, page.hardware)
    assert start(2).hardware == page.hardware


def test_a_stored_pin_gives_way_to_a_flag_that_leaves_its_card_out():
    save_hardware(start(), Hardware(pin={"vae": 2}))
    warnings = []
    assert start(3, warnings.append, gpus="0").hardware == Hardware(gpus=(0,))
    assert len(warnings) == 1


def test_other_commands_are_not_changed_by_the_tab(cli):
    plan = ("plan", "inpaint", "--assume-gpus", "2x24GiB", "--count", 8, "--json")
    before = json.loads(cli(*plan)[1])
    save_hardware(start(), EVERYTHING)
    assert json.loads(cli(*plan)[1]) == before
    assert (sources.load({}, {}).hardware, sources.load({}, {}).given) == (Hardware(), set())


@pytest.mark.links
def test_saving_keeps_comments_line_ends_links_and_later_edits(file, tmp_path):
    target = tmp_path / "dotfile.toml"
    target.write_bytes(b"\xef\xbb\xbf# mine\r\n[hardware_tab]\r\ndtype = 'float32'  # why\r\n")
    target.chmod(0o640)
    file.symlink_to(target)
    page = start()
    target.write_bytes(target.read_bytes().replace(b"# mine", b"port = 7931 # mine"))
    save_hardware(page, Hardware(dtype="float16", fp8=True))
    saved = target.read_bytes()
    assert (b"port = 7931 # mine\r\n" in saved, b'"float16"  # why\r\n' in saved) == (True, True)
    assert saved.count(b"\n") == saved.count(b"\r\n")
    assert (file.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)


def test_a_failed_save_leaves_the_file_as_it_was(file, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    file.write_text("port = 7931\n")
    before = set(file.parent.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StudioError, match=r"config\.toml cannot be written: No space.*--config"):
        save_hardware(start(), EVERYTHING)
    assert (file.read_text(), set(file.parent.iterdir())) == ("port = 7931\n", before)


def test_a_file_that_was_spoilt_meanwhile_is_not_overwritten(file):
    page = start()
    file.write_text("port = ")
    with pytest.raises(StudioError, match="not valid TOML"):
        save_hardware(page, EVERYTHING)
    assert file.read_text() == "port = "


def test_auto_is_kept_on_virtual_gpus_where_the_page_starts_with_stages(tmp_path, monkeypatch):
    from shardstudio_ui import serving

    class Started(Exception):
        pass

    def engine(chosen, host, store):
        store.close()
        raise Started(chosen)

    def page():
        flags = {"virtual_gpus": "2", "data_dir": str(tmp_path)}
        with pytest.raises(Started) as started, serving.running(sources.load(flags, {})):
            pass
        return started.value.args[0]

    monkeypatch.setattr(serving, "Engine", engine)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the server sets Gradio's variables
    assert page().hardware.strategy == "stages"
    save_hardware(page(), Hardware(strategy="auto"))
    assert page().hardware.strategy == "auto"
