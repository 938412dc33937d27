"""What benchmarks read from the native runner: its instruction set, its time, and the size of its weights."""

from typing import Any

from . import library


def instruction_set() -> str | None:
    """Returns the instruction set in use, or None if the C++ code was not built."""
    return None if library.cpp is None else library.instruction_set()


def seconds_inside() -> float:
    """Returns the time that this thread has spent computing in the C++ code so far."""
    return library.cpp.seconds_inside()


def _core_of(model: Any) -> Any:
    runner: Any = model.runtime.runner("native")
    return runner.model.core


def weight_bytes(model: Any) -> int:
    """Returns the bytes of weights that a step without masks reads."""
    return _core_of(model).bytes


def read_seconds(model: Any) -> float:
    """Times one pass that does nothing but read those weights, which is the least that a step can take."""
    core, before = _core_of(model), seconds_inside()
    library.cpp.read_weights(core, library.threads())
    return seconds_inside() - before
