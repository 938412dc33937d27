"""How much memory is left in a container."""

import sys

import pytest

from modeling_tidar.runners.control_groups import memory_left

VERSION_2 = {"memory.current": "700", "memory.stat": "anon 400\nactive_file 100\ninactive_file 200"}
VERSION_1 = {
    "memory.usage_in_bytes": "700",
    "memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 0",
}


@pytest.mark.parametrize(
    ("groups", "folders", "expected"),
    [
        ("0::/", {"": VERSION_2 | {"memory.max": "1000"}}, 600),
        ("0::/", {"": VERSION_2 | {"memory.max": "max"}}, sys.maxsize),
        ("0::/a/b", {"a": VERSION_2 | {"memory.max": "900"}, "a/b": VERSION_2 | {"memory.max": "2000"}}, 500),
        ("3:cpu:/\n2:memory:/docker/1", {"memory": VERSION_1 | {"memory.limit_in_bytes": "1000"}}, 400),
    ],
)
def test_it_is_the_least_that_any_control_group_leaves_and_files_count_as_free(groups, folders, expected, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(groups + "\n")
    for name, files in folders.items():
        (folder := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (folder / file).write_text(content + "\n")
    assert memory_left(tmp_path) == expected
