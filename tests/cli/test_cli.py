import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shardstudio import settings
from shardstudio.cli.main import parser
from shardstudio.cli.request_flags import request_values
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.pipelines.records.request_records import request_of
from shardstudio.planning import assumed
from shardstudio.requests.tasks import InpaintRequest
from tests import jobs

ROOT = Path(__file__).parents[2]
DEMO = ("--demo", "--virtual-gpus", "2")


def test_generate_needs_neither_gradio_nor_torch_in_its_own_process(tmp_path):
    script = (
        "import sys; sys.modules['gradio'] = None\n"
        "from shardstudio.cli.main import main\n"
        "code = main(sys.argv[1:])\n"
        "sys.exit(code + 10 * ('torch' in sys.modules))"
    )
    arguments = [
        "generate",
        "inpaint",
        "--demo",
        "--prompt",
        "red",
        "--count",
        "2",
        "--seed",
        "4",
        "--out",
        tmp_path,
    ]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert sorted(read_record(Path(line))["seed"] for line in done.stdout.splitlines()) == [4, 5]
    assert "Step 8 of 8" in done.stderr


@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        ("inpaint", "picture"),
        ("inpaint --image EXAMPLE", "mask"),
        ("inpaint --image MINE", "mask"),
        ("inpaint --demo --image MINE", "mask"),
        ("inpaint --demo --mask MINE", "picture"),
        ("flux --demo --init-image MINE --preprocess canny", "control picture"),
    ],
)
def test_an_example_stands_in_only_under_demo_and_beside_examples(cli, tmp_path, flags, missing):
    example = settings.ASSETS / "examples/scene.png"
    files = {"EXAMPLE": example, "MINE": shutil.copy(example, tmp_path)}
    code, _, errors = cli("generate", *(files.get(word, word) for word in flags.split()))
    assert (code, f"The {missing} is missing" in errors) == (2, True)


def test_emphasis_is_on_unless_a_flag_or_a_stored_picture_says_otherwise():
    def asked(*flags):
        flags = parser().parse_args(["generate", "inpaint", "--image=a", "--mask=b", *flags])
        return InpaintRequest(**request_values(flags))

    assert (asked().emphasis, asked("--no-emphasis").emphasis) == (True, False)
    record = read_record(ROOT / "tests/released/inpaint.png")
    assert "emphasis" not in record
    assert not request_of(record).emphasis
    assert request_of(record | {"emphasis": True}).emphasis


def test_a_list_of_prompts_with_two_controls(cli, tmp_path):
    (tmp_path / "list.txt").write_text("red\r\n\r\nblue\r\n", encoding="utf-16")
    flags = (
        "--preprocess",
        "canny",
        "--preprocess",
        "blur",
        "--control-scale",
        0.5,
        "--save-control",
    )
    code, out, _ = cli(
        "generate",
        "flux",
        *DEMO,
        *flags,
        "--prompts",
        tmp_path / "list.txt",
        "--steps",
        2,
        "--out",
        tmp_path,
    )
    records = [
        read_record(Path(line))
        for line in sorted(out.splitlines(), key=lambda n: n.split("flux-")[-1])
    ]
    assert (code, [record["prompt"] for record in records]) == (0, ["red", "blue"])
    assert [(c["preprocess"], c["scale"]) for c in records[0]["controls"]] == [
        ("canny", 0.5),
        ("blur", 0.5),
    ]
    assert len(list(tmp_path.glob("*control-*.png"))) == 2


def test_outpainting_needs_no_mask(cli, tmp_path):
    code, out, _ = cli(
        "generate", "inpaint", *DEMO, "--outpaint-left", 16, "--steps", 2, "--out", tmp_path
    )
    made = jobs.pixels(out.strip())
    assert (code, made.shape) == (0, (64, 80, 3))
    assert jobs.difference(made[:, 16:], jobs.pixels(settings.ASSETS / "examples/scene.png")) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("generate flux --steps 0", "steps is 0"),
        ("generate flux --steps many", "--steps"),
        ("generate flux --guidance nan", "guidance is nan"),
        ("generate flux --seed -1", "seed is -1"),
        ("generate flux --size big", "size 'big'"),
        ("generate flux --control-start 0.9 --control-end 0.5", "A control's start"),
        ("generate flux --image nothing.png", "The picture 'nothing.png' cannot be opened"),
        ("generate flux --image requirements.txt", "'requirements.txt' is not a picture, but"),
        ("generate flux --lora nothing.safetensors:0.5", "LoRA nothing.safetensors was not found"),
        ("generate flux --lora a.safetensors:lots", "LoRA weight 'lots'"),
        ("generate flux --model sdxl-inpaint", "is an SDXL inpainting model"),
        ("generate flux --gpus 0,7", "There is no GPU 7"),
        ("generate flux --strategy fastest", "strategy 'fastest'"),
        ("generate flux --out requirements.txt/x", "is a file"),
        ("generate inpaint --strength 0.01", "leave no step"),
        ("generate inpaint --grow -2", "grow is -2"),
        ("plan flux --assume-gpus 2xlots", "'lots' is not an amount of memory"),
        ("bench --only nothing", "'nothing' is unknown"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, monkeypatch, arguments, words):
    monkeypatch.chdir(ROOT)
    code, out, errors = cli(*arguments.split(), *DEMO)
    assert (code, out, len(errors.splitlines())) == (2, "", 1)
    assert words in errors


def test_plan_works_offline_as_json_and_as_a_table(cli, hub):
    hub.down = True
    arguments = (
        "plan",
        "flux",
        "--assume-gpus",
        "2x22731MiB",
        "--assume-os",
        "linux",
        "--count",
        8,
        "--strategy",
        "stages",
    )
    plan = json.loads(cli(*arguments, "--json")[1])
    assert (plan["fits"], plan["strategy"], set(plan["placement"].values())) == (
        True,
        "stages",
        {"cuda:0", "cuda:1"},
    )
    controlnet = 2_140_876_800 - 349_271_552  # less its last block, which feeds nothing
    assert sum(gpu["weights_bytes"] for gpu in plan["gpus"]) == 2 * (
        11_901_408_320 + controlnet + 4_762_310_656 + 123_060_480 + 83_819_683
    )
    assert [gpu["budget_bytes"] for gpu in plan["gpus"]] == [21707 * 2**20] * 2
    assert "33.0 MB a step" in cli(*arguments, "--blocks")[1]
    refusal = json.loads(cli("plan", "flux", "--assume-gpus", "2GiB", "--json")[1])
    assert (refusal["fits"], "is missing" in refusal["reason"]) == (False, True)


@pytest.mark.posix
def test_doctor_reports_without_the_token(cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secretsecretsecret")
    monkeypatch.setattr("shardstudio.cli.doctor._STEPS", 2)
    code, out, _ = cli("doctor", "--virtual-gpus", "3")
    assert (code, out.count(": correct")) == (0, 6)
    # Flux's fused layers round otherwise than stock's, which on some CPUs moves a pixel by one.
    of_flux, of_sdxl = re.findall(r"3 pictures in flight: differs from one device by (\d+) ", out)
    assert int(of_flux) <= 1 and int(of_sdxl) == 0
    for check in (
        "in bfloat16: differs",
        "in float16: differs",
        "with sequence: differs",
        "with sequence through host memory: differs",
        "with tensor: differs",
        "with guidance: differs",
    ):
        assert check in out
    assert "gloo on 3 GPUs passes its self-test, all-reduce at" in out
    assert "measured" not in out
    assert f"Workers' log: {settings.log_file()}" in out
    assert "Hub token: set" in out
    assert "secret" not in out


@pytest.mark.workers
def test_doctor_tries_only_what_runs_without_nccl(cli, monkeypatch):
    monkeypatch.setattr("shardstudio.cli.doctor._STEPS", 2)
    monkeypatch.setattr("shardstudio.system.name", lambda: "windows")
    code, out, _ = cli("doctor", "--virtual-gpus", "2")
    assert code == 0, out
    assert "gloo" not in out and "Only the tensor strategy needs NCCL" in out
    assert re.findall(r", with (.*): differs", out) == ["sequence through host memory", "guidance"]


@pytest.mark.workers
def test_bench_saves_what_it_prints(cli, tmp_path, monkeypatch):
    from shardstudio.checkpoints import synthetic

    monkeypatch.setattr(synthetic, "compute_bound", synthetic.demo)
    monkeypatch.setattr("shardstudio.cli.bench.timed_rows.STEPS", 1)
    code, out, _ = cli(
        "bench", "--virtual-gpus", "2", "--runs", 1, "--out", tmp_path / "bench.json"
    )
    saved = json.loads((tmp_path / "bench.json").read_text())
    assert (code, saved["figures"]) == (0, "measured on the CPU, on virtual GPUs")
    rows = [row for row in saved["rows"] if "none for Windows" not in row.get("skipped", "")]
    assert len(rows) == (9 if sys.platform == "win32" else 10)
    for row in rows:
        assert f"{row['median_seconds']:.3f}" in out, row
        assert row["reserved_peak_bytes"]["0"] >= row["peak_bytes"]["0"] > 0
        assert row["allocator_retries"]["0"] == 0


@pytest.mark.parametrize(("flags", "full_size"), [((), True), (("--small",), False)])
def test_bench_is_full_size_by_default_on_gpus(cli, tmp_path, monkeypatch, flags, full_size):
    monkeypatch.setattr(
        "shardstudio.engine.fleet.hosts.detect", lambda chosen: (chosen, assumed([2**20]))
    )
    cli("bench", *flags, "--only", "flux/stages", "--out", tmp_path / "bench.json")
    saved = json.loads((tmp_path / "bench.json").read_text())
    assert saved["full_size"] is full_size
    size = "1024x1024" if full_size else "128x128"
    assert saved["rows"][0]["skipped"].startswith(f"The size {size} does not fit")


def test_the_readme_table_is_what_plan_says(cli):
    def cell(cards, kind, count):
        arguments = ("plan", kind, "--assume-gpus", cards, "--count", count, "--json")
        plan = json.loads(cli(*arguments)[1])
        notes = " ".join(plan["notes"])
        step = (
            ", streamed"
            if "denoiser blocks" in notes
            else ", tiled VAE"
            if "tiles" in notes
            else ""
        )
        return f"`{plan['strategy']}`{step}"

    rows = re.findall(
        r"^\| `(\w+)` \| (.*) \|$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE
    )
    assert len(rows) > 5
    for cards, cells in rows:
        planned = [cell(cards, kind, count) for kind in ("flux", "inpaint") for count in (1, 8)]
        assert cells.split(" | ") == planned, cards
