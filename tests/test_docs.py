"""The documentation's code blocks run, its relative links resolve, and its API reference is complete."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl
from tests.support.framework_jobs import run_job
from tests.support.helpers import ROOT
from tests.support.rank_pool import get_forkserver_context

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def run_script(path):
    os.chdir(path.parent)
    multiprocessing.set_start_method(None, force=True)  # the platform's default, as in a new interpreter
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page, "python")], ids=str)
def test_python_blocks_run(page, tmp_path):
    (tmp_path / "page.py").write_text(extract_code_blocks(page, "python"))
    if page.name == "frameworks.md":
        run_job(1, "documentation_jobs.run_script", tmp_path / "page.py")
        return
    process = get_forkserver_context().Process(target=run_script, args=[tmp_path / "page.py"])
    process.start()
    process.join()
    assert process.exitcode == 0


def test_shell_blocks_of_the_command_line_page_run(tmp_path):
    commands = extract_code_blocks(ROOT / "docs" / "cli.md", "sh")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    link_targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", prose)
    assert [target for target in link_targets if not (page.parent / target).exists()] == []


def test_api_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in fl.__all__ if f"`{name}" not in reference] == []
