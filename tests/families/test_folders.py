"""All that is particular to a family lies in its folder."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest

import shardstudio
from shardstudio.families import FAMILIES

PACKAGE = Path(shardstudio.__file__).parent
ROOT = PACKAGE.parents[1]
SOURCES = [*PACKAGE.rglob("*.py"), *(ROOT / "components").rglob("*.py")]
EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)


def words_in(files):
    return {word for file in files for word in re.findall(r"\w+", file.read_text("utf-8"))}


def classes_of(family):
    """Its networks, and the other classes of diffusers that it names, such as its pipelines."""
    networks = {own.name for listed in family.classes.values() for own in listed}
    named = words_in(Path(family.folder).rglob("*.py")) & set(dir(diffusers))
    return networks | {name for name in named if name.endswith(("Model", "Pipeline"))}


@EACH_FAMILY
def test_nothing_outside_its_folder_names_its_classes(family):
    shared = set().union(*(classes_of(other) for other in FAMILIES if other != family))
    own = classes_of(family) - shared
    assert family.networks[family.denoiser][0].name in own
    # Routing must work when it is copied alone, so it has a table of its own.
    allowed = Path(family.folder), PACKAGE / "routing"
    outside = (file for file in SOURCES if not any(map(file.is_relative_to, allowed)))
    assert {file: found for file in outside if (found := own & words_in([file]))} == {}


@EACH_FAMILY
@pytest.mark.links
def test_without_its_folder_and_its_line_the_app_still_works(family, tmp_path):
    for name in ("app", "components"):
        shutil.copytree(ROOT / name, tmp_path / name)
    (tmp_path / "assets").symlink_to(ROOT / "assets")
    shutil.rmtree(tmp_path / "app/shardstudio/families" / family.name)
    registry = tmp_path / "app/shardstudio/families/__init__.py"
    registry.write_text(registry.read_text().replace(f'    "{family.name}",\n', ""))
    script = Path(__file__).with_name("without_one.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {other.name for other in FAMILIES if other != family}
