import shutil

import pytest
import torch

from portable.launch import TESTS, output_of, run


@pytest.fixture(scope="session")
def build_outside(tmp_path_factory):
    """Builds a copy of a CMake project against the installed package, and returns its build folder."""

    def build(project):
        source = shutil.copytree(project, tmp_path_factory.mktemp(project.name) / "source")
        options = [f"-Danypu_DIR={output_of(['anypu', 'cmake-dir']).strip()}"]
        if shutil.which("ccache"):
            options.append("-DCMAKE_CXX_COMPILER_LAUNCHER=ccache")
        output_of(["cmake", "-S", source, "-B", source / "build", *options])
        output_of(["cmake", "--build", source / "build"], CCACHE_BASEDIR=source)
        return source / "build"

    return build


@pytest.fixture(scope="session")
def variables_for(build_outside):
    """The variables that a worker needs for a device. Skips if the machine lacks it."""
    foreign = []

    def variables(device):
        if device == "cuda" and (
            not torch.version.cuda or not shutil.which("nvidia-smi") or run(["nvidia-smi"]).returncode
        ):
            pytest.skip("there is no CUDA device")
        if device.startswith("foreign-"):
            if not foreign:
                foreign.append(
                    build_outside(TESTS.parent / "support/copying_device") / "libforeign_device.so"
                )
            return {"FOREIGN_LIBRARY": foreign[0]}
        return {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}

    return variables
