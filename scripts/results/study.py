"""What all experiments share: their size, their folder, and the results that are already in it."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modeling_tidar.cli import main as tidar
from modeling_tidar.training.folder import is_finished


@dataclass(frozen=True)
class Size:
    """How much work each experiment does. The defaults are for 2 CPU cores."""

    device: str = "cpu"
    processes: int = 2  # Models this small train faster side by side, with a thread each.
    seeds: int = 3
    # The base model, and the runs that start from it.
    vocabulary: int = 2048
    width: int = 128
    layers: int = 3
    length: int = 128
    base_steps: int = 2000
    steps: int = 500
    batch_size: int = 8
    learning_rate: float = 1e-3
    held_out_rows: int = 512
    prompts: int = 24
    # The pretrained model, which also judges the small ones' text.
    backbone: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    drafter: str = "bundled"
    training_prompts: int = 192
    training_seconds: float = 480
    backbone_batch_size: int = 1
    answer_tokens: int = 128
    backbone_prompts: int = 12
    backbone_rows: int = 32
    questions: int = 40
    question_tokens: int = 160


SIZES = {
    "cpu": Size(),
    "gpu": Size(
        device="cuda",
        processes=1,
        vocabulary=8192,
        width=512,
        layers=8,
        length=512,
        base_steps=20_000,
        steps=10_000,
        batch_size=32,
        learning_rate=3e-4,
        prompts=100,
        training_prompts=4000,
        training_seconds=1800,
        backbone_batch_size=16,
        backbone_prompts=72,
        backbone_rows=512,
        questions=1319,
        question_tokens=256,
    ),
}


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*.txt")) if path.is_dir() else [path]:
        digest.update(file.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Study:
    folder: Path
    size: Size
    inputs: dict[str, Path]

    def check_folder(self) -> None:
        """Refuses a folder whose results were made at another size, or from other inputs."""
        now = {"size": dataclasses.asdict(self.size)} | {name: _digest(path) for name, path in self.inputs.items()}
        for name, value in now.items():
            if self.once(f"given-{name}", functools.partial(now.get, name)) != value:
                raise ValueError(f"{self.folder} holds results for another --{name}. Choose another --folder.")

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Returns the result saved as `name`, after computing and saving it if there is none."""
        path = self.folder / "measured" / f"{name}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(compute()))
            path.with_suffix(".part").replace(path)
        return json.loads(path.read_bytes())

    def is_trained(self, name: str) -> bool:
        return is_finished(self.folder / name)

    def training_log(self, name: str) -> list[dict[str, float]]:
        return json.loads((self.folder / name / "trainer_state.json").read_bytes())["log_history"]

    def train(self, name: str, recipe: str, **sections: dict[str, Any]) -> None:
        """Runs or resumes `tidar train`, with `sections` as overrides."""
        overrides = [
            f"{section}.{key}={value if isinstance(value, str | Path) else json.dumps(value)}"
            for section, values in sections.items()
            for key, value in values.items()
        ]
        overrides += [f"training.output_dir={self.folder / name}", f"training.use_cpu={self.size.device == 'cpu'}"]
        tidar(["--traceback", "train", recipe, *overrides])
