import argparse
import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardstudio import settings
from shardstudio.cli.main import parser
from shardstudio.errors import BadInput
from shardstudio.settings import OPTIONS, Hardware, Limits, Settings, sources
from shardstudio.settings.sources import naming_the_file
from shardstudio.units import GIB, MAX_BYTES, MIB, exact_text, parse_bytes

ROOT = Path(__file__).parents[2]
PLAN = ("plan", "flux", "--assume-gpus", "2x24GiB")

# Each setting: as a flag's text, as TOML's own value, and what both mean.
WRITTEN = {
    "gpus": (" 2, 0,2,", "[2, 0]", (2, 0)),
    "strategy": ("tensor", "'tensor'", "tensor"),
    "prefer": ("throughput", "'throughput'", "throughput"),
    "dtype": ("float16", "'float16'", "float16"),
    "reserve": ("0", "0", 0),
    "cap": ("0=1.5GiB, 1=8 gb", "{0 = '1.5GiB', 1 = '8GB'}", {0: 3 * GIB // 2, 1: 8 * 10**9}),
    "pin": ("vae=1,unet=0", "{vae = 1, unet = 0}", {"vae": 1, "unet": 0}),
    "fp8": ("YES", "true", True),
    "int8": ("YES", "true", True),
    "compile": ("1", "true", True),
    "block_cache": ("1e-1", "0.1", 0.1),
    "via_host": ("no", "false", False),
    "virtual_gpus": ("2,1GiB", "[2, '1GiB']", (256 * MIB, 256 * MIB, GIB)),
    "demo": ("True", "1", True),
    "models_dir": ("~", "'~'", (Path.home(),)),
    "depth_model": ("a/b", "'a/b'", "a/b"),
    "person_model": ("a/b", "'a/b'", "a/b"),
    "pose_model": ("a/b", "'a/b'", "a/b"),
    "select_model": ("c/d", "'c/d'", "c/d"),
    "no_metadata": ("1", "true", True),
    "hang_seconds": ("30", "30", 30.0),
    "data_dir": ("~/pictures", "'~/pictures'", Path.home() / "pictures"),
    "host": ("::1", "'::1'", "::1"),
    "port": ("7931", "7931", 7931),
    "open_browser": ("1", "true", True),
    "share": ("0", "false", False),
    "auth": ("team:a:b", "'team:a:b'", ("team", "a:b")),
    "public": ("1", "true", True),
    "owner_key": ('["k"]', """'["k"]'""", '["k"]'),
    "api_keys": ("k, l", "['k', 'l']", ("k", "l")),
    "unload_after": ("90", "90", 90.0),
    "offer": ("a, b", "['a', 'b']", ("a", "b")),
    "max_pixels": ("1_000_000", "1_000_000", 10**6),
    "max_steps": ("9", "9", 9),
    "max_count": ("8", "8", 8),
    "max_owner_count": ("80", "80", 80),
    "max_visitor_uploads": ("50MiB", "'50MiB'", 50 * MIB),
    "max_visitor_results": ("1GiB", "'1GiB'", GIB),
    "max_shared_results": ("3GiB", "'3GiB'", 3 * GIB),
    "max_prompt": ("7", "7", 7),
    "max_upload": ("5MiB", "'5MiB'", 5 * MIB),
    "max_queue": ("6", "6", 6),
    "max_visitor_queue": ("5", "5", 5),
}


def test_a_word_is_read_in_any_case(tmp_path):
    (file := tmp_path / "c.toml").write_text(
        'strategy = "TENSOR"\ngpus = "All"\ndtype = " BFloat16"\npin = {VAE = 1}'
    )
    read = sources.load({"config": str(file)}, {"SHARD_PREFER": "Throughput"}).hardware
    assert read == Hardware(
        strategy="tensor", dtype="bfloat16", prefer="throughput", pin={"vae": 1}
    )
    assert parser().parse_args(["generate", "inpaint", "--sampler", "DDIM"]).sampler == "ddim"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mine.toml"


def from_file(file, text, flags=None, environment=None):
    file.write_text(text, encoding="utf-8")
    return sources.load({"config": str(file)} | (flags or {}), environment or {})


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "config"])
def test_a_setting_means_the_same_wherever_it_is_written(file, name):
    text, native, meant = WRITTEN[name]
    for chosen in (
        sources.load({name: text}, {}),
        sources.load({}, {f"SHARD_{name.upper()}": text}),
        from_file(file, f"{name} = {native}"),
        from_file(file, f"{name} = {json.dumps(text)}"),
    ):
        holder = next(h for h in (chosen, chosen.hardware, chosen.limits) if hasattr(h, name))
        assert getattr(holder, name) == meant
        assert chosen.given - {"config"} == {name}


def test_flags_win_over_the_environment_and_a_space_listens_widely():
    environment = {
        "SHARD_PORT": "1234",
        "SHARD_CAP": "1=2GiB",
        "SHARD_STRATEGY": "tensor",
        "SPACE_ID": "a/b",
    }
    chosen = sources.load({"strategy": "stages"}, environment)
    assert (chosen.port, chosen.hardware.cap) == (1234, {1: 2**31})
    assert chosen.hardware.strategy == "stages"
    assert (chosen.host, chosen.shared) == ("0.0.0.0", True)
    assert (sources.load({}, {}).host, sources.load({}, {}).shared) == ("127.0.0.1", False)


def test_the_file_comes_last_and_a_table_is_replaced_whole(file):
    text = "port = 1\nmax_steps = 1\nmax_count = 1\nfp8 = true\ngpus = 1\n[cap]\n0 = '1GiB'"
    environment = {"SHARD_PORT": "2", "SHARD_MAX_STEPS": "2", "SHARD_MAX_COUNT": ""}
    environment |= {"SHARD_FP8": "0", "SHARD_CAP": "1=2GiB"}
    chosen = from_file(file, text, {"port": "3", "gpus": "all"}, environment)
    assert (chosen.port, chosen.limits.max_steps, chosen.limits.max_count) == (3, 2, 1)
    assert chosen.hardware == Hardware(cap={1: 2 * GIB})
    assert chosen.from_file == {"max_count"}


def test_the_file_is_the_flags_or_the_variables_or_the_default_one(tmp_path):
    default = settings.default_config_file()
    assert default.parents[1].name.startswith("studio-config-")  # not the real user's
    default.parent.mkdir(exist_ok=True)
    for port, path in enumerate((default, tmp_path / "variable", tmp_path / "flag"), 1):
        path.write_text(f"port = {port}")
    variable = {"SHARD_CONFIG": str(tmp_path / "variable")}
    assert sources.load({}, {"SHARD_CONFIG": ""}).port == 1
    assert sources.load({}, variable).port == 2
    assert sources.load({"config": str(tmp_path / "flag")}, variable).port == 3


def test_a_path_in_the_file_starts_from_the_files_folder(file):
    (file.parent / "models").mkdir()
    chosen = from_file(file, "models_dir = 'models'\ndata_dir = 'a'", {"data_dir": "b"})
    assert (chosen.models_dir, chosen.data_dir) == ((file.parent / "models",), Path("b"))


def test_a_file_as_notepad_saves_it(file):
    file.write_bytes("# café\r\nfp8 = true\r\n[pin]\r\nvae = 1\r\n".encode("utf-8-sig"))
    assert sources.load({"config": str(file)}, {}).hardware == Hardware(fp8=True, pin={"vae": 1})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("port = true", "port true is not valid. Use a whole number from 1 to 65535"),
        ("max_steps = 2.5", "max_steps 2.5 is not valid"),
        ("max_steps = 0", "max_steps 0 is not valid"),
        ("block_cache = nan", "block_cache nan is not valid. Use a number from 0 to 1"),
        ("fp8 = 'maybe'", "fp8 'maybe' is not valid. Use true or false"),
        ("strategy = 'fastest'", "strategy 'fastest' is unknown. Use auto, stages"),
        ("gpus = []", "No GPU is chosen"),
        ("gpus = [true]", "gpus is not valid"),
        ("gpus = [[0]]", "gpus is not valid"),
        ("host = 5", "host 5 is not valid. Use text"),
        ("data_dir = 2026-01-01", "data_dir is not valid"),
        ("models_dir = 'nowhere'", "is not a folder"),
        pytest.param(
            "models_dir = '~nobodyx/m'",
            "key models_dir: the home folder '~nobodyx'",
            marks=pytest.mark.posix,
        ),
        ("reserve = 2", "key reserve: '2' is not an amount of memory"),
        ("[cap]\nfirst = '1GiB'", "cap is not valid. Use GPU numbers with sizes"),
        ("[pin]\ndecoder = 1", "pin 'decoder' is unknown"),
        ("max-steps = 5", "Did you mean max_steps?"),
        ("config = 'other.toml'", "'config' is not a setting of this file"),
        ("version = 2\nlater = 1", "Upgrade"),
        ("version = 'one'", "Write version = 1"),
        ("hardware_tab = 1", "hardware_tab is not a table"),
        ("[hardware_tab]\nfp8 = 7", "[hardware_tab], key fp8"),
        ("port = 1\nport = 2", "Write each key once"),
        ("[pin]\nvae = 1\nvae = 2", "Write each key once"),
        ('\nmodels_dir = "C:\\Users\\me"', "line 2 (models_dir)"),
        ("port = 1".encode("utf-16"), "Save it as UTF-8"),
        ("auth = 'hunter2'", "auth is not valid. Use the form USER:PASSWORD"),
        ("auth = team:hunter2", "line 1 (auth)"),
        ("owner_key = ['hunter2']", "owner_key is not valid"),
        ("password = 'hunter2'", "'password' is not a setting"),
        ("[cap]\nauth = 'team:hunter2'", "auth does not belong here. Move it above"),
        ("[cap]\nsecret = 'hunter2'", "cap is not valid"),
        ("[hardware_tab]\nowner_key = 'hunter2'", "owner_key does not belong here"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_bad_file_exits_2_with_one_message_and_no_secret(cli, file, content, words):
    if content is not None:
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    code, out, errors = cli(*PLAN, "--config", file)
    assert (code, out, len(errors.splitlines())) == (2, "", 1)
    assert words in errors.partition(str(file))[2]
    assert "hunter2" not in errors


@pytest.mark.parametrize(
    ("flag", "text", "words"),
    [
        pytest.param(
            "--models-dir",
            "~nobodyx/m",
            "--models-dir: the home folder '~nobodyx' was not found",
            marks=pytest.mark.posix,
        ),
        pytest.param(
            "--data-dir", "~nobodyx/m", "--data-dir: the home folder", marks=pytest.mark.posix
        ),
        pytest.param(
            "--config", "~nobodyx/m", "--config: the home folder", marks=pytest.mark.posix
        ),
        ("--models-dir", "m" * 5000, "is not a folder"),
        ("--reserve", "9" * 400 + "GiB", "too much memory"),
        ("--cap", "0=99999999999999GiB", "too much memory"),
        ("--cap", "0", "--cap: cap '0' is not valid"),
        ("--virtual-gpus", "9" * 5000, "is not a list of 1 to 16 GPUs"),
        ("--assume-gpus", "99999999999999GiB", "too much memory"),
        ("--assume-gpus", "9" * 5000 + "x1GiB", "is not a list of 1 to 16 GPUs"),
        ("--hang-seconds", "inf", "Use a number from 1 to 1000000"),
        ("--auth", "hunter2", "--auth: auth is not valid"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_flag_exits_2_with_one_message(cli, flag, text, words):
    before_the_command = flag != "--assume-gpus"
    code, out, errors = cli(*((flag, text, *PLAN) if before_the_command else (*PLAN, flag, text)))
    assert (code, out, len(errors.splitlines())) == (2, "", 1)
    assert words in errors
    assert "hunter2" not in errors


@pytest.mark.parametrize("text", ["null", "123", "true", '"quoted"', "{}"])
def test_a_variable_is_not_read_as_json(text):
    assert sources.load({}, {"SHARD_OWNER_KEY": text}).owner_key == text


def test_a_bad_variable_is_named():
    with pytest.raises(BadInput, match=r"^SHARD_PORT: port 'x' is not valid"):
        sources.load({}, {"SHARD_PORT": "x"})


def test_the_largest_card_can_be_planned_for(cli):
    code, out, _ = cli("plan", "flux", "--assume-gpus", f"16x{exact_text(MAX_BYTES)}", "--json")
    assert (code, json.loads(out)["fits"]) == (0, True)


@given(st.integers(0, MAX_BYTES))
def test_a_size_survives_being_written(size_bytes):
    assert parse_bytes(exact_text(size_bytes)) == size_bytes


def test_the_file_reaches_a_command_and_is_named_when_it_is_in_the_way(cli, file):
    file.write_text("gpus = [0, 2]")
    plan = json.loads(cli("--config", file, *PLAN[:-1], "3x24GiB", "--json")[1])
    assert ([gpu["index"] for gpu in plan["gpus"]], plan["groups"]) == ([0, 2], [[0, 2]])
    code, _, errors = cli(*PLAN, "--config", file)
    refusal = 'There is no GPU 2. In "GPUs" (--gpus), choose GPU 0 or 1.'
    assert (code, errors) == (2, f"error: {refusal} {file} sets gpus.\n")


def test_a_name_that_only_starts_like_a_setting_does_not_name_the_file():
    chosen = Settings(from_file=frozenset({"demo"}))
    message = "demo-flux is a Flux model."
    assert naming_the_file(message, chosen) == message


def test_settings_are_plain_values_that_read_nothing(monkeypatch):
    monkeypatch.setenv("SHARD_FP8", "1")
    chosen = Settings(hardware=Hardware(cap={0: GIB}), auth=("team", "hunter2"), owner_key="sesame")
    assert not replace(chosen.hardware, compile=True).fp8
    assert pickle.loads(pickle.dumps(chosen)) == replace(chosen) != replace(chosen, demo=True)
    assert "hunter2" not in repr(chosen)
    assert "sesame" not in repr(chosen)


@pytest.mark.parametrize(
    ("group", "values", "words"),
    [
        (Hardware, {"strategy": "fastest"}, "strategy 'fastest' is unknown. Use auto, stages"),
        (Hardware, {"dtype": "int4"}, "dtype 'int4' is unknown"),
        (Hardware, {"prefer": None}, "prefer is not valid. Use latency, throughput"),
        (Hardware, {"gpus": ()}, "No GPU is chosen"),
        (Hardware, {"cap": {0: -1}}, "cap -1 is not valid"),
        (Hardware, {"block_cache": 2}, "from 0 to 1"),
        (Limits, {"max_steps": 0}, "max_steps 0 is not valid"),
        (Settings, {"port": 0}, "port 0 is not valid"),
    ],
)
def test_a_bad_value_from_code_is_bad_input(group, values, words):
    with pytest.raises(BadInput, match=words):
        replace(group(), **values)


def test_every_command_has_config_and_explains_its_settings():
    def commands(parent):
        yield parent
        for action in parent._actions:
            if isinstance(action, argparse._SubParsersAction):
                for child in action.choices.values():
                    yield from commands(child)

    assert [name for name, option in OPTIONS.items() if not option.field.description] == []
    for command in commands(parser()):
        assert "--config FILE" in command.format_help()
        if command.prog.endswith("bench"):
            assert [action.dest for action in command._actions if not action.help] == []


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert [option.flag for option in OPTIONS.values() if f"| `{option.flag}" not in page] == []


def test_the_documented_example_loads(file):
    example = (
        (ROOT / "docs/settings.md").read_text("utf-8").split("```toml\n")[1].partition("```")[0]
    )
    assert from_file(file, example).hardware.cap == {0: 20 * GIB}
