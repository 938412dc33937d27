"""Loads a checkpoint with the code that it carries, as where the package is not installed."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

import modeling_tidar

# The start of a script in which the package cannot be imported.
WITHOUT_THE_PACKAGE = "import sys\nsys.modules['modeling_tidar'] = None\n"


def _import_standalone():
    """Imports the two files as a package of their own, as Transformers does, and hides ours from them."""
    folder = Path(modeling_tidar.__file__).parent / "standalone"
    spec = importlib.util.spec_from_file_location("checkpoint_code", folder / "__init__.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    find_spec = importlib.util.find_spec
    with mock.patch("importlib.util.find_spec", lambda name: None if name == "modeling_tidar" else find_spec(name)):
        return importlib.import_module("checkpoint_code.modeling_tidar_standalone")


standalone = _import_standalone()


def as_standalone(model, folder, **options):
    """Saves a model of the package, and opens it with the standalone file."""
    model.save_pretrained(folder)
    loaded = standalone.TiDARForCausalLM.from_pretrained(folder, **options)
    assert type(loaded).__module__ == standalone.__name__
    return loaded
