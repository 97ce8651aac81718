"""Says in one line why a C++ extension that needs the vendor's toolkit does not build."""

import functools
import re
from types import ModuleType

_MISSING_TOOLKIT_HEADER = re.compile(
    r"fatal error: '?((?:third_party/)?(?:torch_npu/|op.plugin/|acl/|aclnn|atb/|hccl/)[^\s:']*)"
)


def explain_missing_toolkit(cpp_extension: ModuleType) -> None:
    from torch_npu.utils._error_code import unsupported

    run_ninja = cpp_extension._run_ninja_build

    def failure_of(build_directory: str, verbose: bool, error_prefix: str) -> RuntimeError | None:
        try:
            run_ninja(build_directory, verbose, error_prefix)
        except RuntimeError as error:
            return error
        return None

    @functools.wraps(run_ninja)
    def build(build_directory: str, verbose: bool, error_prefix: str) -> None:
        if (error := failure_of(build_directory, verbose, error_prefix)) is None:
            return
        # A verbose build prints the compiler's output, and keeps none of it.
        output = failure_of(build_directory, False, error_prefix) if verbose else error
        if found := _MISSING_TOOLKIT_HEADER.search(str(output)):
            why = f"it includes {found[1]} from Huawei's toolkit. Only extensions for the host build here"
            raise unsupported(error_prefix.removeprefix("Error ").capitalize(), why)
        raise error

    vars(cpp_extension)["_run_ninja_build"] = build
