"""A wheel and a git install, each in a new environment of its own, run the main job, the plugin and the tab."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from lightning_inplace import Report

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
SOURCES = ("pyproject.toml", "README.md", ".gitignore")
PRINT_ORIGINS = """
import importlib.metadata, lightning_inplace
print(lightning_inplace.__file__)
print(importlib.metadata.distribution("lightning-inplace").locate_file(""))
"""
SILENT_FAULT = """import torch
def test_rounding():
    y = torch.randn(4, requires_grad=True).tanh()
    y.data.round_()
    y.sum().backward()
"""


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_project():
    """The working tree as it is now. Building in the checkout would leave files there, and pick up stale ones."""
    project = Path("project").absolute()
    shutil.copytree(CHECKOUT / "lightning_inplace", project / "lightning_inplace")
    for name in SOURCES:
        shutil.copy(CHECKOUT / name, project)
    return project


def wheel():
    run(sys.executable, "-m", "build", "--outdir", "dist", copy_of_project())  # through an sdist, as a release is
    (file,) = Path("dist").glob("*.whl")
    return file


def git_url():
    project = copy_of_project()
    git = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Copy the project")
    return f"git+{project.as_uri()}"


def install(requirement):
    """A new environment that has the package alone, and borrows its dependencies from this one."""
    home = Path("environment").absolute()
    venv.create(home, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", requirement)
    (packages,) = home.glob("lib/*/site-packages")
    # Python does not follow the .pth files of a borrowed folder, so an editable install there stays out of reach.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return home / "bin", packages


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*") if "__pycache__" not in path.parts}


@contextmanager
def tensorboard(python):
    """Yields a function that fetches a path from the server."""
    flags = ["--logdir=lightning_logs", "--host=127.0.0.1", "--port=0", "--load_fast=false"]
    flags += ["--reload_task=blocking", "--reload_interval=0"]  # it reads the logs before it serves
    with subprocess.Popen([python, "-m", "tensorboard.main", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            printed = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", printed)):
                line = server.stderr.readline()
                assert line, f"tensorboard ended:\n{printed}"
                printed += line
            yield lambda path: build_opener(ProxyHandler({})).open(address[0] + path, timeout=60).read()
        finally:
            server.terminate()


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_new_install_runs_the_main_job_and_shows_the_tab(source):
    scripts, packages = install(source())
    assert files_in(packages / "lightning_inplace") == files_in(CHECKOUT / "lightning_inplace")
    origins = run(scripts / "python", "-c", PRINT_ORIGINS).splitlines()
    assert [Path(origin).is_relative_to(packages) for origin in origins] == [True, True]

    # Without its explicit guard, so that the command and Lightning's entry point have to supply one.
    example = (CHECKOUT / "examples" / "detector_head.py").read_text()
    Path("train.py").write_text(example.replace("callbacks=[guard]", "callbacks=[]"))
    run(scripts / "lightning-inplace", "--fix", "train.py")
    report = Report.load("lightning_logs/version_0/inplace")
    assert (report.status, [patch.site.module for patch in report.patches]) == ("repaired", ["head.2"])

    Path("test_model.py").write_text(SILENT_FAULT)
    gate = subprocess.run(
        [scripts / "python", "-m", "pytest", "--inplace", "test_model.py"], capture_output=True, text=True
    )
    assert gate.returncode == 1 and "written  test_model.py:4" in gate.stdout, gate.stdout + gate.stderr

    with tensorboard(scripts / "python") as fetch:
        tab = json.loads(fetch("/data/plugins_listing"))["inplace"]
        assert (tab["enabled"], tab["tab_name"]) == (True, "In-place")
        page = fetch(tab["loading_mechanism"]["module_path"])
        assert page == (packages / "lightning_inplace/dashboard/static/index.js").read_bytes()
        assert [each["name"] for each in json.loads(fetch("/data/plugin/inplace/runs"))] == ["version_0"]
        assert "head.2" in json.dumps(json.loads(fetch("/data/plugin/inplace/report?run=version_0"))["report"])
