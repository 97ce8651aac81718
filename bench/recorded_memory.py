"""Prints a dry run's memory beside what MindSpeed-LLM recorded on cards, for the named configurations.

Run it with the Python and the variables of `make mindspeed`. docs/will-it-fit.md has the method.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIGURATIONS = """qwen3_8b_tp2_pp2_vpp2_noop_layer qwen3_8b_tp2_pp4_vpp2 seed_oss_36b_tp2pp2
    qwen3_30b_tp4_cp2_ep2 qwen3-30b-layer2-dist deepseek_v3_mcore_tp1_pp2_ep4"""
# Data, tokenizers and checkpoints are not in the repository.
DROPPED = re.compile(r"--(data-path|tokenizer-.*|load|save|vocab-size|num-workers|log-dir|tensorboard-dir)")
# The least that a kernel asks for, in MiB. A card counts it unless TASK_QUEUE_ENABLE is 2.
WORKSPACE = 16


def launch_of(script: Path, folder: str) -> tuple[list[str], dict[str, str]]:
    """The arguments and variables that the script would give torchrun."""
    spy = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('launch.json', 'w'))"
    shell = f'torchrun() {{ "{sys.executable}" -c "{spy}" "$@"; }}; python() {{ torchrun "$@"; }}; . "$0"'
    subprocess.run(["bash", "-c", shell, script], cwd=folder, capture_output=True, timeout=60, check=False)
    arguments, variables = json.loads(Path(folder, "launch.json").read_text())
    return arguments, variables


def on_made_up_data(arguments: list[str]) -> list[str]:
    groups = [group.split("\0") for group in re.split(r"\0(?=--)", "\0".join(arguments))]
    given = {name: values for name, *values in groups}
    [words] = given.get("--padded-vocab-size") or given["--vocab-size"]
    kept = [word for group in groups if not DROPPED.fullmatch(group[0]) for word in group]
    # This tokenizer adds one word.
    return [
        *kept,
        *f"--mock-data --num-workers 0 --tokenizer-type NullTokenizer --vocab-size {int(words) - 1}".split(),
    ]


def predict(script: Path, ranks: list[int], checkouts: list[Path]) -> dict[int, tuple[float, float]]:
    """Each rank's steady and highest allocated MiB, as the trainer itself prints them."""
    with tempfile.TemporaryDirectory() as folder:
        arguments, variables = launch_of(script, folder)
        start = next(index for index, word in enumerate(arguments) if word.endswith(".py"))
        world = arguments[arguments.index("--nproc_per_node") + 1]
        programs = Path(sys.executable).parent
        variables |= {
            "PYTHONPATH": os.pathsep.join(map(str, checkouts)),
            "PATH": f"{programs}:{variables['PATH']}",
        }
        options = ["--dry-run", "--steps", "1", "--world", world, "--ranks", ",".join(map(str, ranks))]
        trainer = [str(checkouts[-1] / arguments[start]), *on_made_up_data(arguments[start + 1 :])]
        command = [str(programs / "anypu"), "run", *options, "--devices", world, *trainer]
        result = subprocess.run(
            command, cwd=folder, env=variables, capture_output=True, text=True, timeout=3000
        )
    lines = re.findall(r"\[Rank (\d+)\] \(after.*? allocated: (\S+) \| max allocated: (\S+)", result.stdout)
    if result.returncode != 0 or len(lines) < len(ranks):
        raise RuntimeError(f"{script.name} failed:\n{result.stdout[-2000:]}\n{result.stderr[-6000:]}")
    workspace = 0 if variables.get("TASK_QUEUE_ENABLE") == "2" else WORKSPACE
    return {int(rank): (float(steady), float(peak) + workspace) for rank, steady, peak in lines}


def main(names: list[str]) -> None:
    checkouts = [Path(os.environ[name]).resolve() for name in ("MEGATRON", "MINDSPEED", "MINDSPEED_LLM")]
    tests = checkouts[-1] / "tests"
    print("| Configuration | Rank | Steady, card | Dry run | Error | Peak, card | Dry run | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in names or CONFIGURATIONS.split():
        recorded = json.loads(next(tests.glob(f"**/baseline*/{name}.json")).read_text())["memo info"]
        predicted = predict(next(tests.glob(f"**/{name}.sh")), [each["rank"] for each in recorded], checkouts)
        for each in recorded:
            pairs = zip(
                (each["allocated memory"], each["max allocated memory"]), predicted[each["rank"]], strict=True
            )
            cells = [f"{card:,.0f} | {ours:,.0f} | {ours / card - 1:+.1%}" for card, ours in pairs]
            print(f"| `{name}` | {each['rank']} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
