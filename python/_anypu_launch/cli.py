"""The `anypu` command."""

import argparse
import os
import runpy
import shlex
import signal
import sys
import uuid
from typing import NoReturn

import _anypu_launch._options as _options

from . import dry_run, run
from .environment import PACKAGE, devices_were_chosen, switch_on_variables
from .rank_lines import PREFIX_TEMPLATE
from .watching import run_watched


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"anypu: {message}\n")


def _add_device_options(parser: argparse.ArgumentParser) -> None:
    for option in _options.OPTIONS:
        text = f"{option.help}; or set {option.variable}"
        if option.placeholder:
            parser.add_argument(f"--{option.name}", metavar=option.placeholder, action="append", help=text)
        else:
            parser.add_argument(f"--{option.name}", action="append_const", const="1", help=text)


def _version() -> str:
    """Importing the module would import PyTorch."""
    return runpy.run_path(str(PACKAGE / "_build_info.py"))["VERSION"]


def _make_parser() -> _Parser:
    parser = _Parser(prog="anypu", description="Runs Ascend NPU code on the machine you have.")
    parser.add_argument("--version", action="version", version=f"anypu {_version()}")
    commands = parser.add_subparsers(dest="action", required=True, metavar="{run,env,chips,doctor,cmake-dir}")
    runner = commands.add_parser("run", help="run a command with the npu device on", allow_abbrev=False)
    _add_device_options(runner)
    runner.add_argument("--nproc", metavar="N", help="start N ranks with torchrun")
    runner.add_argument("--world", metavar="N", help="in a dry run, play some of N ranks without the others")
    runner.add_argument(
        "--ranks", metavar="R[,R]", help="the ranks of --world to play, such as 0,511 (default: 0)"
    )
    runner.add_argument("--steps", metavar="N", help="end a Python program after N optimizer steps")
    runner.add_argument(
        "--prefix-output", action="store_true", help="start each line of a rank with [rank N]"
    )
    runner.add_argument(
        "--expect",
        metavar="OPERATOR",
        action="append",
        help="fail unless this operator or collective, or `any`, ran on the device; may be repeated",
    )
    runner.add_argument("-m", dest="is_module", action="store_true", help="the command is a Python module")
    runner.add_argument(
        "command", nargs=argparse.REMAINDER, help="a .py file or a program, and its arguments"
    )
    _add_device_options(commands.add_parser("env", help='switch it on in a shell: eval "$(anypu env)"'))
    commands.add_parser("chips", help="list the chips that --chip takes")
    commands.add_parser("doctor", help="show what was detected, and test it")
    commands.add_parser("cmake-dir", help="print the folder for find_package(anypu)")
    return parser


def _given_options(arguments: argparse.Namespace) -> dict[str, str]:
    return {
        option.name: ",".join(given) if option.is_list else given[-1]
        for option in _options.OPTIONS
        if (given := getattr(arguments, option.name.replace("-", "_")))
    }


def _check_gpu() -> None:
    """Otherwise the reason would be buried in a traceback of the program's `import torch`."""
    environment = dict(os.environ)
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    try:
        from anypu._native import C

        C.npu.check_gpu_is_available()
    except (ImportError, RuntimeError) as error:
        raise ValueError(str(error).splitlines()[0]) from error
    finally:
        os.environ.clear()
        os.environ.update(environment)


def _variables(options: dict[str, str]) -> dict[str, str]:
    if _options.Settings(options, "--").on_gpu:
        _check_gpu()
    # The processes that share a run's name share its report. A run inside another adds to the outer one's.
    outer = None if "report" in options else os.environ.get("_ANYPU_RUN")
    return switch_on_variables(options, "--") | {"_ANYPU_RUN": outer or uuid.uuid4().hex}


def _count_ranks(text: str | None) -> int | None:
    if text is None:
        return None
    if text.strip() not in map(str, range(1, _options.MAX_DEVICES + 1)):
        raise ValueError(f"--nproc must be a whole number from 1 to {_options.MAX_DEVICES}, not {text!r}")
    return int(text)


def _count_steps(text: str) -> str:
    if not text.strip().isdecimal() or not 1 <= int(text) < 2**63:
        raise ValueError(f"--steps must be a whole number from 1, not {text!r}")
    return str(int(text))


def _run(arguments: argparse.Namespace) -> int:
    options = _given_options(arguments)
    ranks = _count_ranks(arguments.nproc)
    expected = arguments.expect and _options.read_expectations(
        os.fsencode(",".join(arguments.expect)), "--expect"
    )
    if arguments.prefix_output and ranks is None:
        raise ValueError("--prefix-output tells ranks apart, so it needs --nproc")
    world = dry_run.read_world(arguments.world, arguments.ranks)
    is_dry = _options.Settings(options, "--").dry_run
    if world and (ranks is not None or not is_dry):
        raise ValueError("--world plays ranks whose peers do not run, so it needs --dry-run and no --nproc")
    devices, processes = (dry_run.devices_for(world[0]), len(world[1])) if world else (ranks, ranks)
    if devices is not None and not devices_were_chosen():
        os.environ["ANYPU_DEVICES"] = os.environ["_ANYPU_IMPLIED_DEVICES"] = str(devices)
    environment = os.environ | _variables(options) | (dry_run.world_variables(*world) if world else {})
    if arguments.steps is not None:
        environment["_ANYPU_STEPS"] = _count_steps(arguments.steps)
    if processes is not None:
        environment.setdefault("OMP_NUM_THREADS", str(run.threads_per_rank(processes)))
    if arguments.prefix_output:
        environment["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"] = PREFIX_TEMPLATE

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("run needs a command, as in: anypu run train.py")
    program = run.resolve(command, ranks, arguments.is_module, arguments.prefix_output)
    if world:
        program = [sys.executable, "-m", "_anypu_launch.dry_run", *program]
    # If no process of this run uses the device, an earlier run's findings must not pass for its own.
    os.environ["_ANYPU_RUN"] = environment["_ANYPU_RUN"]
    _options.Settings(options, "--").begin_reports()
    # Python ignores these two, and an ignored signal would stay ignored in the command.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if expected or is_dry:
        return run_watched(program, environment, expected or [], is_dry)
    # Replacing this process is what lets exit status and signals pass through.
    os.execve(program[0], program, environment)


def _list_chips() -> None:
    row = "{:18}{:8}{:>11}{:>6}{:>8}{:>5}  {}".format
    print(row("Chip", "Series", "Memory", "Cube", "Vector", "SoC", "Other names"))
    default = _options.chips()[0]
    for chip in sorted(_options.chips(), key=lambda chip: (not chip.is_card, chip.soc_version, chip.name)):
        names = chip.aliases.split() + (["(the default)"] if chip.name == default.name else [])
        figures = f"{chip.memory / 2**30:.2f} GiB", chip.cube_cores, chip.vector_cores, chip.soc_version
        print(row(chip.name, chip.series, *figures, " ".join(names)).rstrip())


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["doctor"]:
        from anypu import _doctor

        return _doctor.main(argv[1:])

    parser = _make_parser()
    arguments = parser.parse_args(argv)
    # Without anypu.pth, this process would still carry its shell's mark.
    os.environ.pop("_ANYPU_SHELL", None)
    try:
        if arguments.action == "run":
            return _run(arguments)
        if arguments.action == "env":
            for name, value in (_variables(_given_options(arguments)) | {"_ANYPU_SHELL": "1"}).items():
                print(f"export {name}={shlex.quote(value)}")
        elif arguments.action == "chips":
            _list_chips()
        else:
            print(PACKAGE / "lib" / "cmake" / "anypu")
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return 0
