"""Checkpoints as earlier releases wrote them, with their code. Those releases come from the git history."""

import io
import shutil
import subprocess
import tarfile
import warnings
from pathlib import Path

import pytest
from checkpoints.format_1.make import loss_of
from processes import run_python
from transformers import AutoModel

TESTS = Path(__file__).parents[1]
# A commit for each format, and whether the code that it saves has checksums. All of them save many files of code.
RELEASES = {
    1: ("c3d45d992d36", False),
    2: ("f852176dd54f", False),
    3: ("3eb63d216026", False),
    4: ("0270b0078003", True),
    5: ("d20303b43ff9", True),
}
SAVE = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]  # It would find today's.
sys.modules["_tidar_native"] = None  # It was built for today's release.
from checkpoints.format_1.make import build, loss_of
model = build("llama")
model.save_pretrained("saved")
print(model.config.format_version, loss_of(model))
"""


def unpack_release(commit, folder):
    if not shutil.which("git"):
        pytest.skip("needs git")
    archive = subprocess.run(["git", "archive", commit, "modeling_tidar"], cwd=TESTS.parent, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def files_in(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


@pytest.mark.parametrize("version", RELEASES)
def test_a_checkpoint_with_its_old_code_opens_whole_and_can_be_saved_over(tmp_path, version):
    commit, has_checksums = RELEASES[version]
    unpack_release(commit, tmp_path)
    saved_version, loss = run_python("-c", SAVE, folder=tmp_path, PYTHONPATH=str(TESTS)).split()
    folder = tmp_path / "saved"
    old_code = files_in(folder, "*.py")
    assert int(saved_version) == version and "modeling_tidar.py" in old_code

    model, info = AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert loss_of(model) == pytest.approx(float(loss), rel=1e-4)

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        model.save_pretrained(folder)
    model.save_pretrained(tmp_path / "new")
    assert files_in(folder) == files_in(tmp_path / "new")
    subfolders = [path for path in folder.iterdir() if path.is_dir()]
    assert list(map(files_in, subfolders)) == ([] if has_checksums else [old_code])
    for aside in subfolders:
        assert any(str(aside) in str(warning.message) for warning in warned)
