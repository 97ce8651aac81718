"""Lists the public interface of the installed anypu."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import _anypu_launch._options as _options
import torch
import torch.distributed.fsdp.sharded_grad_scaler  # 0.1.0 cannot import its own version before this.

import anypu
import torch_npu

PACKAGE = Path(anypu.__file__).parent
# Importing these changes the process.
NOT_IMPORTED = ["torch_npu.contrib.transfer_to_npu", "torch_npu._inductor"]
# The vendor's modules that programs use in spite of their underscore.
UNDERSCORED = ["torch_npu._C", "torch_npu._C._cd", "torch_npu._C._distributed_c10d", "torch_npu._afd"]
OTHER_NAMES = [
    "torch.Tensor.npu",
    "torch.Tensor.is_npu",
    "torch.nn.Module.npu",
    "torch.version.cann",
    "torch.nn.DropoutWithByteMask",
    "torch.nn.functional.dropout_with_byte_mask",
    "torch.compiler.npugraph_mark_step_begin",
    "torch.distributed.is_hccl_available",
    "torch.distributed.reinit_process_group",
    "torch.npu.default_generators",
    "torch.npu.sdp_kernel",
    "torch.npu._sleep",
    "torch.npu._lazy_init",
    "torch.npu._lazy_call",
    "torch.npu.memory._record_memory_history",
    "torch.npu.memory._snapshot",
    "torch.npu.memory._dump_snapshot",
    "torch.npu.memory._set_allocator_settings",
    "torch_npu.utils.storage._rebuild_npu_tensor",
    "torch_npu.npu._format.Format",
    "torch_npu.__version__",
    "torch_npu.float4_e2m1fn_x2",
    "torch_npu.hifloat8",
]


def parameters(value):
    """Each parameter as "KIND NAME=DEFAULT", or None for what has no signature."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        f"{each.kind.name.lower().replace('positional_or_keyword', 'any')} {each.name}"
        + ("" if each.default is each.empty else "=" + re.sub(r" at 0x\w+", "", repr(each.default)))
        for each in found
    ]


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith(("anypu", "torch_npu"))


def _public_modules(package):
    yield package.__name__
    for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if "._" not in found.name and found.name not in NOT_IMPORTED:
            yield from _public_modules(importlib.import_module(found.name))


def _names_in(module):
    if hasattr(module, "__all__"):
        return module.__all__
    homes = (module.__name__, "anypu._C")
    return [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and str(getattr(value, "__module__", "")).startswith(homes)
    ]


def python_names():
    names = set(OTHER_NAMES)
    for module in [*_public_modules(anypu), *_public_modules(torch_npu), *UNDERSCORED, "torch.npu"]:
        names |= {module, *(f"{module}.{name}" for name in _names_in(importlib.import_module(module)))}
    for name in list(names):
        value = pkgutil.resolve_name(name)
        if inspect.isclass(value):
            members = {member for base in value.__mro__ if _is_ours(base) for member in vars(base)}
            names |= {f"{name}.{member}" for member in members if member[0] != "_" and hasattr(value, member)}
    return {name: parameters(pkgutil.resolve_name(name)) for name in sorted(names)}


def operator_schemas():
    return sorted(
        str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("npu::")
    )


def _declarations(text):
    text = re.sub(r"//.*|^#.*|\[\[\w+\]\]|\bANYPU_\w+", "", text, flags=re.MULTILINE)
    text = re.sub(r"private:.*?^};", "};", text, flags=re.MULTILINE | re.DOTALL).replace("public:", "")
    text = re.sub(r"\) const \{.*\}", ") const;", text)
    text = re.sub(
        r"enum class (\w+) \{([^}]*)\}", lambda m: f"enum {m[1]} {{{m[2].replace(',', ';')};}}", text
    )
    scopes = []
    for piece, end in re.findall(r"((?:[^;{}]|\{\})*)([;{}])", text):
        piece = " ".join(piece.split()).replace("( ", "(")
        if end == "{":
            scopes.append(piece.split()[-1])
        elif end == "}":
            scopes.pop()
        elif piece:
            yield "::".join(scopes), piece


def header_declarations():
    """Each as "HEADER<tab>SCOPE<tab>DECLARATION", in the header's order."""
    return [
        f"{header.name}\t{scope}\t{declaration}"
        for header in sorted((PACKAGE / "include" / "anypu").glob("*.h"))
        for scope, declaration in _declarations(header.read_text())
    ]


def options():
    commands = {f"anypu {name}": ["_anypu_launch", name] for name in ("run", "env", "doctor", "cmake-dir")}
    lines = set()
    for label, command in (commands | {"pytest": ["pytest", "--noconftest"]}).items():
        text = subprocess.check_output([sys.executable, "-m", *command, "--help"], text=True)
        flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)([ =]\S)?", text, re.MULTILINE)
        lines |= {
            f"{label} {flag}{' VALUE' if value else ''}"
            for flag, value in flags
            if label != "pytest" or flag.startswith("--npu")
        }
    return sorted(lines)


def variables():
    """Those that the sources name."""
    sources = [*PACKAGE.rglob("*.py"), *(PACKAGE.parents[1] / "src").rglob("*.cpp")]
    prefixes = "ANYPU|ASCEND|HCCL|NPU|OMPI|PERF_DUMP|PMIX?|PYTORCH_NPU|SLURM|TASK_QUEUE|TORCH"
    pattern = re.compile(rf'"((?:{prefixes})_[A-Z_]*[A-Z])"')
    found = {name for path in sources for name in pattern.findall(path.read_text())}
    found -= {"ASCEND_PROFILER_OUTPUT", "NPU_TENSORPIPE"}  # A folder and a back end.
    return sorted(found | {option.variable for option in _options.OPTIONS})
