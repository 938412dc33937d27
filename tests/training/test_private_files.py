"""What holds a user's prompts is readable by that user alone."""

import os
import stat
from unittest.mock import Mock

import pytest
from tiny import make_tokenizer, stock_model

from modeling_tidar.cli import main
from modeling_tidar.training.answers import AnswerFile
from modeling_tidar.training.drafter.mask_job import MaskJob

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs the modes of POSIX")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_the_folder_run_is_private_also_when_an_older_job_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MaskJob, "write", Mock(side_effect=KeyboardInterrupt))
    stock_model().save_pretrained("stock")
    make_tokenizer().save_pretrained("stock")
    for _ in ("new", "resumed"):
        assert main(["train-drafter", "stock", "--output", "drafter"]) == 130
        assert (mode_of(tmp_path / "drafter"), mode_of(tmp_path / "drafter/run")) == (0o755, 0o700)
        (tmp_path / "drafter/run").chmod(0o755)


def test_a_file_of_answers_is_private_also_an_older_one(tmp_path):
    path = tmp_path / "answers.jsonl"
    AnswerFile(path).add({(1, 2): [3]})
    assert mode_of(path) == 0o600
    path.chmod(0o644)
    assert AnswerFile(path) == {(1, 2): [3]} and mode_of(path) == 0o600
