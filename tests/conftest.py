import importlib.util

import pytest
import torch
from fixed_costs import use_fixed_costs
from tiny import train_guesser

from modeling_tidar.runners.measure import measure_costs
from modeling_tidar.runners.native.preparation import NativeRunners


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDAR_CACHE", str(tmp_path.parent / f"{tmp_path.name}-copies"))
    if importlib.util.find_spec("datasets"):
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture(autouse=True, scope="session")
def fixed_costs():
    with pytest.MonkeyPatch.context() as patch:
        use_fixed_costs(patch)
        yield


@pytest.fixture
def measured_costs(monkeypatch):
    """Has the costs measured, as they are for users."""
    for module in ("generation.runtime", "generation.draft_runners", "runners.compiled.preparation"):
        monkeypatch.setattr(f"modeling_tidar.{module}.measure_costs", measure_costs)


@pytest.fixture
def without_native(monkeypatch):
    def refuse(*_):
        raise NotImplementedError("this test leaves it out")

    monkeypatch.setattr(NativeRunners, "new", refuse)


@pytest.fixture(params=["plain", "native"])
def each_runner(request):
    """Runs a test twice: `runner="auto"` means the plain runner, and then the native one wherever that can run."""
    if request.param == "plain":
        request.getfixturevalue("without_native")
    return request.param


@pytest.fixture(scope="session")
def guessers():
    """Returns a trained model by family. Tests share them, so one that changes a model copies it first."""
    trained = {}
    return lambda family="llama": trained.get(family) or trained.setdefault(family, train_guesser(family))


@pytest.fixture
def guesser(guessers):
    return guessers()


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A checkpoint with its tokenizer. See `served.py`."""
    from served import make_folder  # The command needs `datasets`, which the GPU's tests go without.

    return make_folder(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def served(chat_folder):
    from served import serving

    with serving(chat_folder, "--drafting", "tree") as server:
        yield server
