import pytest

from shardstudio.machine import ram

V2_STAT = "anon 500\nactive_file 20\ninactive_file 30\n"
V1_STAT = "inactive_file 1\ntotal_active_file 20\ntotal_inactive_file 30\n"


def v2(limit):
    return {"memory.max": limit, "memory.current": 600, "memory.stat": V2_STAT}


def v1(limit):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 600, "memory.stat": V1_STAT}


@pytest.mark.parametrize(
    ("membership", "groups", "room"),
    [
        ("0::/", {"": v2(1000)}, [450]),
        ("0::/pod/app", {"pod/app": v2("max"), "pod": v2(800)}, [250]),
        ("5:cpu:/a\n4:memory:/docker/abc\n0::/", {"memory": v1(1000)}, [450]),
        ("4:memory:/a", {"memory/a": v1(2000), "memory": v1(1000)}, [1450, 450]),
        ("0::/user.slice", {"user.slice": v2("max")}, []),
    ],
)
def test_a_containers_room_counts_its_file_cache_as_free(tmp_path, membership, groups, room):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{membership}\n")
    for group, files in groups.items():
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(str(content))
    assert list(ram.room_in_cgroups(tmp_path)) == room


def test_the_tighter_of_the_machine_and_the_container_holds(monkeypatch):
    monkeypatch.setattr(ram, "room_in_cgroups", lambda _: iter([2**60, 450]))
    assert ram.available_bytes() == 450
    monkeypatch.setattr(ram, "room_in_cgroups", lambda _: iter([2**60]))
    assert 0 < ram.available_bytes() < 2**50
