"""The package as users install it, run outside the checkout. Run with `pytest -m download`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.download
ROOT = Path(__file__).parents[1]
CHECK = """
import sys, modeling_tidar.training.recipe as recipe
files = recipe.shipped_recipes().values()
assert all(file.is_file() and file.is_relative_to(sys.argv[1]) for file in files)
print(*(file.name for file in files))
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(("source", "has_compiler"), [("wheel", True), ("git", False)])
def test_an_installed_copy_answers_with_the_bundled_drafter(tmp_path, source, has_compiler):
    copy, site, pip = tmp_path / "copy", tmp_path / "site", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "runs", "__pycache__", ".*_cache"))
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            run("git", *command, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, package, env=os.environ | {"CXX": "no-such-compiler"})
    shutil.rmtree(copy)
    assert any(site.glob("_tidar_native*.so")) == has_compiler

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    shipped = run(sys.executable, "-c", CHECK, site, **elsewhere).stdout.split()
    assert set(shipped) == {path.name for path in (ROOT / "configuration").iterdir()}
    flags = ["--max-new-tokens", "32", "--drafting", "tree", "--no-lookup"]
    result = run(site / "bin/tidar", "generate", "What is the capital of France?", *flags, **elsewhere)
    assert "Paris" in result.stdout
    assert float(result.stderr.splitlines()[-1].split()[2]) > 1.3
    assert ("native" if has_compiler else "plain") in result.stderr.splitlines()[-1]
    assert result.stderr.count("was not built") == (not has_compiler) == ("no-such-compiler" in result.stderr)
