"""The wheel's metadata, the action and the build's checks. tests/install has the tests that compile."""

import email
import importlib.metadata
import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import yaml
from scikit_build_core import build

import anypu
from support import ROOT, run

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def pretend_torch(folder, version, library_hash="one"):
    """What pip knows of an installed PyTorch."""
    (info := folder / "torch-0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    (info / "RECORD").write_text(f"torch/lib/libtorch_cpu.so,sha256={library_hash},1\n")


def executable(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def checkout(tmp_path):
    """The repository without its C++ and Python, in a folder whose name a shell would split."""
    shutil.copytree(ROOT / "cmake", (folder := tmp_path / "a $checkout") / "cmake")
    (folder / "scripts").mkdir()
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", "scripts/cached_wheel.py"):
        shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.mark.parametrize(
    ("kind", "installed", "label", "requirement"),
    [
        ("wheel", "2.12.1+cu130", "+torch2.12.1", "torch==2.12.1"),
        ("wheel", "2.17.0.dev20270101+cpu", "+torch2.17.0.dev20270101", "torch==2.17.0.dev20270101"),
        ("wheel of an sdist", "2.12.1", "", "torch==2.12.1"),
        ("editable", "2.12.1", "", "torch>=2.7.1"),
    ],
)
def test_a_wheel_names_its_pytorch(kind, installed, label, requirement, checkout, tmp_path, monkeypatch):
    pretend_torch(tmp_path, installed)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(checkout)
    if "sdist" in kind:
        (checkout / "PKG-INFO").touch()
    name = getattr(build, f"prepare_metadata_for_build_{kind.split()[0]}")(str(tmp_path))
    metadata = email.message_from_string((tmp_path / name / "METADATA").read_text())
    assert metadata["Version"] == anypu.__version__ + label
    assert [each for each in metadata.get_all("Requires-Dist") if "extra ==" not in each] == [requirement]


class Job:
    """Runs the action's shell steps as a runner does, in a new environment that borrows pip."""

    def __init__(self, checkout, folder):
        self.checkout, self.folder = checkout, folder
        run(sys.executable, "-m", "venv", "--without-pip", venv := folder / "a $venv")
        self.python = venv / "bin/python"
        [self.packages] = venv.glob("lib/python3.*/site-packages")
        # Asking the import system for pip would break this process's later import of setuptools.
        (self.packages / "pip").symlink_to(importlib.metadata.distribution("pip").locate_file("pip"))

    def step(self, index, outputs=(), status=0):
        step = ACTION["runs"]["steps"][index]
        values = {"${{ inputs.python }}": str(self.python)}
        values |= {f"${{{{ steps.wheel.outputs.{name} }}}}": value for name, value in dict(outputs).items()}
        assert "${{" not in step["run"]
        return run(
            *("bash", "-eo", "pipefail", "-c", step["run"]),
            status=status,
            GITHUB_ACTION_PATH=str(self.checkout),
            GITHUB_OUTPUT=str(self.folder / "outputs"),
            RUNNER_TEMP=str(self.folder),
            **{name: values[expression] for name, expression in step["env"].items()},
        )

    def outputs(self):
        self.step(0)
        return dict(line.split("=", 1) for line in (self.folder / "outputs").read_text().splitlines())


def test_the_key_follows_the_sources_and_pytorchs_build(checkout, tmp_path):
    job = Job(checkout, tmp_path)
    assert "Install PyTorch first" in job.step(0, status=1).stderr
    pretend_torch(job.packages, "2.13.0+cpu")
    keys = [job.outputs()["key"]]
    assert keys[0].startswith(f"anypu-torch2.13.0+cpu-{sysconfig.get_config_var('SOABI')}-")

    job.checkout = checkout.rename(tmp_path / "elsewhere")
    (job.checkout / "README.md").write_text("Other words")
    (job.checkout / "cmake/__pycache__").mkdir(exist_ok=True)
    (job.checkout / "cmake/__pycache__/new.pyc").touch()
    assert job.outputs()["key"] == keys[0]

    (job.checkout / "cmake/public.map").write_text("{};")
    keys.append(job.outputs()["key"])
    pretend_torch(job.packages, "2.13.0+cpu", library_hash="another")
    keys.append(job.outputs()["key"])
    assert len(set(keys)) == 3


def test_a_restored_wheel_is_installed_and_nothing_is_built(checkout, tmp_path):
    job = Job(checkout, tmp_path)
    pretend_torch(job.packages, "2.13.0")
    outputs = job.outputs()
    (folder := Path(outputs["folder"])).mkdir()
    with zipfile.ZipFile(folder / "anypu-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("anypu.py", "print('from the cache')")
        wheel.writestr("anypu-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: anypu\nVersion: 1\n")
        wheel.writestr("anypu-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("anypu-1.dist-info/RECORD", "")
    job.step(2, outputs)
    assert run(job.python, "-m", "anypu", cwd=tmp_path).stdout == "from the cache\n"


def test_without_the_cpu_index_pytorch_comes_from_the_usual_one(tmp_path):
    python = executable(tmp_path / "python", 'echo "$*"; case "$*" in *--index-url*) exit 1; esac')
    result = run("bash", ROOT / "scripts/install-torch.sh", python, "2.12.1")
    first, second = result.stdout.splitlines()
    assert first.endswith("/whl/cpu") and second.endswith("torch==2.12.1") and "usual index" in result.stderr


def test_the_demo_installs_no_system_package_and_no_linter():
    def plan(target):
        return run("make", "--dry-run", "--always-make", target, cwd=ROOT, MAKEFLAGS="").stdout

    for step in ("install-system-packages.sh", "-r requirements-dev.txt"):
        assert step in plan("test") and step not in plan("demo")


@pytest.mark.parametrize(
    ("compiler", "version", "headers", "message"),
    [
        ("GNU", "10.3.1", {}, "needs GCC 11 or Clang 16"),
        ("Clang", "15.0.7", {}, "needs GCC 11 or Clang 16"),
        ("GNU", "11.1.0", {"unistd.h": "#define __GLIBC_PREREQ(a, b) (b <= 28)"}, "needs glibc 2.30"),
        ("Clang", "16.0.0", {"bit": "", "charconv": ""}, "needs the C++20 library of GCC 11"),
    ],
)
def test_the_build_names_what_is_too_old(compiler, version, headers, message, tmp_path):
    for name, text in headers.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.24)
        set(CMAKE_CXX_COMPILER_FORCED ON)
        project(old CXX)
        set(CMAKE_CXX_COMPILER_ID {compiler})
        set(CMAKE_CXX_COMPILER_VERSION {version})
        set(CMAKE_REQUIRED_INCLUDES "{tmp_path}")
        include("{ROOT}/cmake/Platform.cmake")""")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build", status=1, PATH=path)
    assert message in " ".join(result.stderr.split())
