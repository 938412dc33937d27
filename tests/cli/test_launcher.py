"""What happens before a command runs: help, the version and the number of threads."""

import pytest
import torch
from processes import run_python

from modeling_tidar.cli import main
from modeling_tidar.runners.control_groups import cpu_quota
from modeling_tidar.runners.native import library

HELP = """
import contextlib, io, sys, tidar_launcher
for words, expected in ((["--help"], "train-drafter"), (["--version"], "tidar "), (["genrate"], "invalid choice")):
    sys.argv[1:], said = words, io.StringIO()
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        tidar_launcher.main()
    assert expected in said.getvalue() and "torch" not in sys.modules
"""


def test_help_and_the_version_need_no_torch(tmp_path):
    run_python("-c", HELP, folder=tmp_path)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/1\n2:memory:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_the_quota_is_the_least_of_a_process_s_control_groups(groups, files, expected, tmp_path):
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000", "../../../proc/self/cgroup": groups}
    for name, content in files.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n")
    assert cpu_quota(tmp_path) == (expected or cpu_quota(tmp_path / "nothing"))


def test_threads_follow_the_quota_unless_they_are_given(monkeypatch, capsys):
    before = torch.get_num_threads()
    monkeypatch.setattr(library, "most_threads", 2)
    try:
        torch.set_num_threads(8)
        assert library.threads() == 2
        for flags, expected in (([], 2), (["--threads", "3"], 3), (["--threads", "0"], 3)):
            assert main(["generate", "a", "--model", "./nothing", *flags]) == 1
            assert library.threads() == torch.get_num_threads() == expected
        assert "--threads" in capsys.readouterr().err
    finally:
        torch.set_num_threads(before)
