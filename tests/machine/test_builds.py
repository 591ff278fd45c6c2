"""Cards that the driver has and torch cannot use."""

import subprocess
from pathlib import Path

import pytest

from shardstudio import settings
from shardstudio.engine.fleet import hosts
from shardstudio.machine import builds
from shardstudio.machine.builds import Build
from shardstudio.planning import Card, Host
from shardstudio.protocol import Found
from shardstudio.settings import sources

CPU, CUDA_13, CUDA_12 = Build("2.13.0+cpu"), Build("2.13.0", "13.0"), Build("2.13.0+cu126", "12.6")
AMPERE, VOLTA, BLACKWELL = (8, 6), (7, 0), (12, 0)


def command(tag):
    return f"-m pip install torch==2.13.0+{tag} --index-url https://download.pytorch.org/whl/{tag}`"


@pytest.mark.parametrize(
    ("build", "driver", "cards", "cause", "remedy"),
    [
        (CPU, "580.65", [AMPERE], "built without CUDA", command("cu130")),
        (CPU, "550.54", [AMPERE], "built without CUDA", command("cu126")),
        (CPU, "580.65", [AMPERE, VOLTA], "built without CUDA", command("cu126")),
        (CPU, "470.10", [VOLTA], "update it to 525 or later, then run", command("cu126")),
        (CUDA_13, "575.57", [AMPERE], "needs driver 580", command("cu126")),
        (CUDA_13, "575.57", [BLACKWELL], "needs driver 580", "update it to 580 or later."),
        (CUDA_12, "470.10", [VOLTA], "needs driver 525", "update it to 525 or later."),
        (CPU, "470.10", [(3, 5)], "built without CUDA", "so old a card."),
    ],
)
def test_the_cause_and_the_remedy(build, driver, cards, cause, remedy):
    text = builds.unseen_gpus([("RTX", card) for card in cards], build, driver, None)
    assert cause in text
    assert text.endswith(remedy)


def test_a_build_that_should_work_gives_torchs_words_or_the_variable():
    build, cards = Build("2.13.0", "13.0", complaint="CUDA unknown error"), [("RTX", AMPERE)]
    assert "(CUDA unknown error)" in builds.unseen_gpus(cards, build, "580.65", None)
    assert "CUDA_VISIBLE_DEVICES is '7'" in builds.unseen_gpus(cards, build, "580.65", "7")


def test_a_card_without_kernels_gets_the_build_that_has_them():
    build = Build("2.13.0", "13.0", ("sm_75", "sm_80", "sm_90a", "compute_90"))
    assert [builds.missing_kernels("x", c, build, "580.65") for c in (AMPERE, BLACKWELL)] == [
        None
    ] * 2
    text = builds.missing_kernels("V100", VOLTA, build, "580.65")
    assert "no kernels for the V100" in text
    assert text.endswith(command("cu126"))


@pytest.fixture
def old_driver(nvml, monkeypatch):
    nvml()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hosts, "probe", lambda _: Found(Host(()), CUDA_13))


def test_doctor_exits_1_and_the_other_commands_warn(old_driver, cli):
    code, out, _ = cli("doctor")
    assert (code, command("cu126") in out, "1 fault found" in out) == (1, True, True)
    for arguments in (("generate", "flux", "--image", "absent.png"), ("plan", "flux")):
        errors = cli(*arguments)[2]
        assert "(RTX 3090, RTX 3090)" in errors
        assert command("cu126") in errors
        assert "No GPU was found" not in errors


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_cards_that_are_hidden_on_purpose_are_no_fault(old_driver, hidden):
    assert hosts.detect(sources.load({}, {"CUDA_VISIBLE_DEVICES": hidden}))[1].fault is None


def test_a_machine_whose_cards_all_lack_kernels_still_starts():
    found = Found(Host((Card(0, "V100", 2**35, unusable="no kernels"),)), CUDA_13)
    chosen, host = hosts.detect(settings.Settings(), found=found)
    assert (chosen.demo, host.backend, host.fault) == (True, "vgpu", "no kernels")


@pytest.mark.posix
def test_make_installs_the_named_build_before_the_rest(tmp_path):
    for name in ("Makefile", "pyproject.toml", "requirements.txt", "requirements-no-deps.txt"):
        (tmp_path / name).write_bytes((Path(__file__).parents[2] / name).read_bytes())

    def installs(*variables):
        command = ["make", "--dry-run", "run", *variables]
        lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
        return [line.partition("pip install ")[2] for line in lines if "pip install" in line]

    chosen = "torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126"
    rest = ["--requirement requirements.txt --editable ."]
    rest.append("--no-deps --requirement requirements-no-deps.txt")
    assert installs("TORCH=cu126") == [chosen, *rest]
    assert installs() == rest
