"""Speeds and links, on virtual GPUs that pass for real ones by having UUIDs."""

import itertools
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from shardstudio.engine.fleet import profiles
from shardstudio.engine.fleet.measurements import Measurements
from shardstudio.engine.fleet.processes import Abandoned, WorkerFailed
from shardstudio.engine.fleet.speeds import Speeds, load_speeds, save_speeds, speeds_file
from shardstudio.events import Done, Notice
from shardstudio.planning import Card, Host, Link, Workload, named_host
from shardstudio.planning.hardware.cards import CardSpeeds
from shardstudio.protocol import Failure, Load, Measure
from shardstudio.runtime import devices, virtual
from shardstudio.settings import Hardware
from shardstudio.worker import runner
from shardstudio.worker.services import measuring
from tests import forking, jobs
from tests.engine.test_pictures import pids
from tests.planning.counting import SILENT
from tests.planning.test_planner import FLUX, SDXL

HOST = Host(tuple(Card(i, "card", 2**28, uuid=str(i)) for i in range(3)), "vgpu")
CHOSEN = Hardware(gpus=(0, 2))


def speeds(flops):
    return CardSpeeds.of(Card(0, "card", 1, flops=flops, host_bytes_per_second=1e9))


@pytest.fixture(autouse=True)
def driver(nvml, empty_cache):
    def install(version="580.65", **options):
        nvml(version, [("card", (8, 6))] * 3, **options)

    install()
    return install


@pytest.fixture
def briefly(monkeypatch):
    for name, seconds in forking.BRIEF_MEASURING.items():
        monkeypatch.setattr(measuring, name, seconds)


@pytest.mark.measures
def test_only_the_chosen_cards_are_measured_and_the_next_start_remembers(driver):
    first = Measurements(HOST, 60)
    assert not first.applied_to(HOST).selected(CHOSEN).measured
    first.measure(CHOSEN)
    host = first.applied_to(HOST)
    assert [card.measured for card in host.cards] == [True, False, True]
    assert (set(host.links), host.measured) == ({(0, 2), (2, 0)}, False)
    assert host.cards[0].flops != Card.flops
    assert host.cards[0].host_bytes_per_second != Card.host_bytes_per_second
    later = Measurements(HOST, 60)
    assert later.applied_to(HOST) == host
    assert (later.are_missing(CHOSEN), later.are_missing(Hardware())) == (False, True)
    driver("590.10")
    assert Measurements(HOST, 60).are_missing(CHOSEN)


@pytest.mark.measures
def test_speeds_taken_beside_a_busy_program_are_not_remembered(driver):
    driver(busy_percent=95)
    (first := Measurements(HOST, 60)).measure(CHOSEN)
    assert (first.are_missing(CHOSEN), Measurements(HOST, 60).are_missing(CHOSEN)) == (False, True)


def test_speeds_are_read_as_they_were_written_unless_one_is_impossible(tmp_path):
    both, path = frozenset({0, 1}), tmp_path / "speeds.json"
    links, corrections = {(0, 1): Link(False, 5e9)}, {("flux", "tensor", both): 1.2}
    written = Speeds({0: speeds(1e12)}, links, {(both, True): 4e9}, True, corrections)
    save_speeds(path, written)
    assert load_speeds(path) == written
    save_speeds(path, replace(written, cards={0: speeds(0.0)}))
    assert load_speeds(path) == Speeds()


@pytest.mark.parametrize("content", ["", "[]", '{"cards": [[0, 0, 1]], "links": []}', "\0\0"])
def test_a_damaged_file_of_speeds_is_measured_anew(content):
    save_speeds(path := speeds_file(HOST), Speeds({0: speeds(1e12)}))
    assert not Measurements(HOST, 60).are_missing(Hardware(gpus=(0,)))
    path.write_text(content)
    assert Measurements(HOST, 60).are_missing(Hardware(gpus=(0,)))


@pytest.mark.usefixtures("briefly")
def test_a_card_that_is_full_is_not_called_measured_and_a_corrupt_link_is_found(machine):
    host = replace(HOST, cards=(replace(HOST.cards[0], total_bytes=1000), *HOST.cards[1:]))
    measurer = measuring.Measurer(Measure(host))
    virtual.machine.corrupt_links.add((1, 2))
    found = measurer.start(SILENT)
    assert [card.measured for card in found.cards] == [False, True, True]
    assert {pair: link.sound for pair, link in found.links.items()} == {(1, 2): False, (2, 1): True}


def test_the_speed_is_that_of_the_heated_card(machine, monkeypatch):
    """On a clock by which each product takes 10 ms, or 20 ms from the second second on."""
    card, readings = machine.cards[0], itertools.count()

    def clock():
        products = card.flops / (2 * 256**3)
        return 0.01 * products + 0.01 * max(0, products - 100) + 1e-9 * next(readings)

    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=clock))
    found = measuring._with_heated_speeds(HOST.cards[0], torch.device("vgpu:0"))
    assert found.flops == pytest.approx(2 * 256**3 / 0.02)


def test_each_speed_that_the_estimates_use_is_measured(monkeypatch):
    """On a simulated card. It multiplies in float32, as any but a real GPU is asked to."""
    true = replace(named_host("3090").cards[0], float32_share=1.0)
    virtual.install([true.total_bytes], weightless=True, speeds=Host((true,)))
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=devices.now))
    found = measuring._with_heated_speeds(Card(0, "x", 1), torch.device("vgpu:0"))
    virtual.install([])
    assert found.flops == pytest.approx(true.flops, rel=0.02)
    assert (found.attention_share, found.float32_share) == pytest.approx((1, 1), rel=0.02)
    assert found.memory_bytes_per_second == pytest.approx(true.memory_bytes_per_second, rel=0.05)


def test_measured_steps_correct_later_estimates_also_after_a_restart():
    host = replace(HOST, cards=tuple(replace(card, total_bytes=2**36) for card in HOST.cards))
    save_speeds(speeds_file(host), Speeds(dict.fromkeys(range(3), speeds(7e13))))

    def plan(strategy, stack=FLUX):
        known = Measurements(host, 60).applied_to(host)
        return profiles.planner(
            stack, Workload(1024, 1024), known, Hardware(strategy=strategy)
        ).plan()

    def slowdown(strategy, stack=FLUX):
        found = plan(strategy, stack)
        return found.step_seconds / found.uncorrected_step_seconds

    before = plan("sequence")
    for _ in range(2):  # a correction must not be corrected again
        steps = [99, *[2 * before.step_seconds] * 3]
        Measurements(host, 60).note_steps(FLUX.family.name, plan("sequence"), steps)
        assert slowdown("sequence") == pytest.approx(2)
    longer = plan("sequence").picture_seconds - before.picture_seconds
    assert longer == pytest.approx(28 * before.step_seconds)
    assert (slowdown("stages"), slowdown("stages", SDXL)) == pytest.approx((2, 1))
    Measurements(host, 60).note_steps(FLUX.family.name, before, [before.step_seconds / 2] * 3)
    assert slowdown("sequence") == pytest.approx(1)
    # A strategy's first picture, beside a game, must not rule it out for good.
    stages = plan("stages")
    Measurements(host, 60).note_steps(FLUX.family.name, stages, [4 * stages.step_seconds] * 3)
    assert slowdown("stages") == pytest.approx(2)


@pytest.mark.parametrize(
    ("flops", "hardware", "is_kept"),
    [(1e6, {}, True), (1e13, {}, False), (1e6, {"block_cache": 0.5}, False)],
    ids=["a job", "a toy model", "skipped steps"],
)
def test_which_jobs_correct_the_estimates(engines, flops, hardware, is_kept):
    save_speeds(speeds_file(HOST), Speeds({0: speeds(flops)}))
    engine = engines(host=HOST, gpus=(0,), **hardware)
    assert isinstance(jobs.ending(engine.submit(jobs.flux(steps=3))), Done)
    assert bool(engine.fleet.host.corrections) is is_kept


def test_a_throttled_card_keeps_its_own_speed_among_alike_ones():
    cards = [Card(i, "x", 1, flops=f, measured=True) for i, f in enumerate((99, 100, 101, 102, 70))]
    assert [card.flops for card in measuring._evened(cards)] == [100, 100, 100, 100, 70]


@pytest.mark.parametrize(("corrupt", "peer_access"), [((0, 1), False), ((0, 2), True)])
def test_a_corrupt_link_between_ranks_switches_peer_access_off(monkeypatch, corrupt, peer_access):
    host = Host(tuple(Card(i, "x", 2**36) for i in range(3)), links={corrupt: Link(False, 1e9)})
    hardware = Hardware(strategy="tensor", gpus=(0, 1))
    plan = profiles.planner(FLUX, Workload(512, 512), host, hardware).plan()
    monkeypatch.setattr(runner, "NcclPeers", lambda *arguments: arguments[-1])
    assert runner.connect(Load(FLUX, host, hardware, plan, store="store"), None) is peer_access


@pytest.mark.posix
def test_auto_times_the_collective_and_plans_with_that(engines):
    # By these copies and cards `tensor` wins, but gloo on loopback is below its 4 GB/s.
    links = {(a, b): Link(True, 1e12) for a in range(3) for b in range(3) if a != b}
    save_speeds(speeds_file(HOST), Speeds(dict.fromkeys(range(3), speeds(1e6)), links))
    engine = engines(host=HOST, strategy="auto", gpus=(0, 1), pictures=1)
    job = engine.submit(jobs.flux(steps=20, controls=()))
    guess = profiles.planner(
        engine.preparer.resolve(job, 0).stack,
        job.needs.work,
        replace(engine.fleet.host, collectives={}),
        job.hardware,
    )
    assert guess.plan().strategy == "tensor"
    assert isinstance(jobs.ending(job), Done)
    assert engine.fleet.deployments[0].plan.strategy == "sequence"
    assert list(Measurements(HOST, 60).applied_to(HOST).collectives) == [frozenset({0, 1})]


@pytest.mark.measures
def test_a_server_leaves_what_doctor_has_measured_since():
    path = speeds_file(HOST)
    save_speeds(path, Speeds({1: speeds(1.0)}, {(0, 1): Link(False, 1.0)}, no_peer_access=True))
    server = Measurements(HOST, 60)
    Measurements(HOST, 60, fresh=True).measure(Hardware(gpus=(1,)))
    anew = load_speeds(path).cards[1]
    server.measure(Hardware(gpus=(2,)))
    with server.self_test([frozenset({0, 1})], Hardware(), print):
        pass
    stored = load_speeds(path)
    assert (set(stored.cards), stored.links, stored.no_peer_access) == ({1, 2}, {}, False)
    assert stored.cards[1] == anew != speeds(1.0)


@pytest.mark.parametrize("hung", [False, True])
def test_going_without_peer_access_is_remembered_once_it_has_mended_an_error(hung):
    measurements, pair = Measurements(HOST, 60), [frozenset({0, 1})]
    with measurements.self_test(pair, Hardware(), print):
        raise WorkerFailed(Failure("it failed", "collectives", is_loss=hung))
    for groups, remembered in (([], False), (pair, not hung)):
        with measurements.self_test(groups, Hardware(), print):
            pass
        assert Measurements(HOST, 60).applied_to(HOST).no_peer_access is remembered


@pytest.mark.usefixtures("briefly")
@pytest.mark.measures
def test_with_via_host_no_direct_copy_is_made_and_no_link_is_remembered(machine):
    found = measuring.Measurer(Measure(HOST.selected(CHOSEN), via_host=True)).start(SILENT)
    assert set(found.links) == {(0, 2), (2, 0)}
    assert {"cpu" in ends for ends in virtual.machine.copied_bytes} == {True}
    (first := Measurements(HOST, 60)).measure(replace(CHOSEN, via_host=True))
    assert first.applied_to(HOST).selected(CHOSEN).measured
    assert Measurements(HOST, 60).applied_to(HOST).links == {}


def test_a_measurement_that_is_cancelled_is_made_for_the_next_job():
    measurements = Measurements(HOST, 60)
    with pytest.raises(Abandoned):
        measurements.measure(CHOSEN, abandon=lambda: True)
    assert measurements.are_missing(CHOSEN)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            "raise RuntimeError('NCCL error.\\nLast error:\\nCuda failure 217')",
            "Last error: Cuda failure 217",
        ),
        ("os._exit(134)", "one crashed"),
    ],
    ids=["error", "crash"],
)
def test_a_failed_self_test_is_tried_again_without_peer_access(engines, in_workers, fault, words):
    in_workers(
        "import os\n"
        "from shardstudio.runtime.parallel.nccl import NcclPeers\n"
        "def broken(self, test=NcclPeers._self_test):\n"
        "    if os.environ.get('NCCL_P2P_DISABLE') != '1':\n"
        f"        {fault}\n"
        "    return test(self)\n"
        "NcclPeers._self_test = broken\n"
    )
    host = replace(HOST, backend="cpu")
    links = {(a, b): Link(True, 1e9) for a in range(3) for b in range(3) if a != b}
    save_speeds(speeds_file(host), Speeds(dict.fromkeys(range(3), speeds(1e9)), links))
    engine = engines(host=host, strategy="tensor", gpus=(0, 1), pictures=1)
    events = list(engine.submit(jobs.flux()).events())
    [notice] = [event.text for event in events if isinstance(event, Notice)]
    assert words in notice
    assert "without peer access" in notice
    assert (type(events[-1]), len(pids(engine))) == (Done, 2)
    assert Measurements(host, 60).applied_to(host).no_peer_access
    assert "NCCL_P2P_DISABLE" not in os.environ


@pytest.mark.parametrize(
    ("name", "changes", "is_kept"),
    [
        ("NVIDIA GeForce RTX 3090", {"flops": 45e12}, True),  # with a power limit
        ("NVIDIA GeForce RTX 3090", {"host_bytes_per_second": 7e8}, True),  # on a riser
        ("NVIDIA GeForce RTX 3090", {"host_bytes_per_second": 4.5e5}, False),
        ("NVIDIA GeForce RTX 3090", {"flops": 9e12}, False),
        ("NVIDIA GeForce RTX 3090", {"int8_share": 0.1}, False),
        ("NVIDIA GeForce RTX 3090", {"flops_per_byte": 9000}, False),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", {"flops": 9e12}, True),
        ("An unknown card", {"flops": 1e10}, False),
    ],
)
def test_a_speed_that_no_such_card_has_is_not_kept(monkeypatch, name, changes, is_kept):
    card = replace(named_host("3090").cards[0], name=name, uuid="0")
    host, found = Host((card,)), Host((replace(card, measured=True, **changes),))
    monkeypatch.setattr("shardstudio.engine.fleet.measurements.ask_once", lambda *_, **__: found)
    (first := Measurements(host, 60)).measure(Hardware())
    assert first.applied_to(host).cards == (found if is_kept else host).cards
    assert not first.are_missing(Hardware())
    assert Measurements(host, 60).are_missing(Hardware()) is not is_kept
