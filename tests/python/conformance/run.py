"""Runs PyTorch's operator, module and optimizer databases on npu against the CPU, and prints a summary."""

import argparse
import collections
import functools
import os
import random
import re
import sys
import warnings

import torch
from tqdm import tqdm

from conformance import compiled, modules, operators, precision
from conformance.compare import chips_refusals, cpu_calls, on_a_card
from conformance.expected_failures import DIFFERENT_ON_A_CARD, EXPECTED_FAILURES
from conformance.workers import results_from_workers
from support import ON_GPU

DATABASES = {"op_db": operators.cases, "module_db": modules.module_cases, "optim_db": modules.optimizer_cases}
if ON_GPU:
    DATABASES = {"op_db": operators.cases}
    # This is TF32 there, whose rounding is far coarser than the tolerance.
    torch.npu.conv.allow_hf32 = False
CASES = [(database, *case) for database, cases in DATABASES.items() for case in cases()]
CASES += [("compiled", *case) for case in compiled.cases()]
CASES += [("precision", *case) for case in precision.cases()]
MOST_REFUSED = 0.05
OUTCOMES = ["passed", "expected failure", "not on the CPU", "FAILED"]


def run_case(index, most):
    database, name, kind, check = CASES[index]
    expected = EXPECTED_FAILURES.get((name, kind)) or EXPECTED_FAILURES.get((name, "*"))
    expected = expected or (on_a_card() and DIFFERENT_ON_A_CARD.get((name, kind)))
    # Those lists are for comparisons with the CPU. The one with float64 has its own exceptions.
    expected = database != "precision" and expected
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    try:
        calls = check(most)
    except Exception as error:
        return index, "expected failure" if expected else "FAILED", 0, str(error)
    if calls == 0:
        return index, "not on the CPU", 0, ""
    # A slice of the samples may leave out the one that fails.
    stale = expected and most == sys.maxsize
    return index, "FAILED" if stale else "passed", calls, "passes, but is listed as an expected failure"


def run_counting(index, most):
    cpu_calls.clear()
    precision.whole_calls.clear()
    chips_refusals.clear()
    return run_case(index, most), cpu_calls + precision.whole_calls, chips_refusals.copy()


def device_works():
    try:
        return torch.ones(1, device="npu").item() == 1
    except RuntimeError:
        return False


def print_summary(results):
    counts = collections.Counter((CASES[index][0], outcome) for index, outcome, *_ in results)
    print(f"\n{'database':10}{'entries':>9}{'calls':>9}", *(f"{outcome:>17}" for outcome in OUTCOMES))
    for database in dict.fromkeys(CASES[index][0] for index, *_ in sorted(results)):
        mine = [(CASES[index][1], calls) for index, _, calls, _ in results if CASES[index][0] == database]
        totals = f"{len({name for name, _ in mine}):9}{sum(calls for _, calls in mine):9}"
        print(f"{database:10}{totals}", *(f"{counts[database, outcome]:17}" for outcome in OUTCOMES))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help='a regular expression for "database entry dtype"')
    parser.add_argument("--slice", type=int, help="run only this many cases, drawn from the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="about the most samples of a case")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--compile", action="store_true", help="send op_db through torch.compile instead")
    parser.add_argument("--precision", action="store_true", help="compare half types with float64 instead")
    options = parser.parse_args()

    chosen = [index for index, case in enumerate(CASES) if re.search(options.match, " ".join(case[:3]))]
    wanted = ["compiled"] if options.compile else ["precision"] if options.precision else DATABASES
    chosen = [index for index in chosen if CASES[index][0] in wanted]
    if options.slice:
        chosen = random.Random(options.seed).sample(chosen, options.slice)
    results, calls, refusals = [], collections.Counter(), collections.Counter()
    # Importing the databases is slow and starts no device, so the workers are forked.
    run = functools.partial(run_counting, most=options.samples)
    finished = results_from_workers(run, chosen, options.jobs, device_works)
    for result, counted, refused in tqdm(finished, total=len(chosen), unit="case", disable=None):
        calls += counted
        refusals += refused
        index, outcome, _, message = result
        results.append(result)
        if outcome == "FAILED":
            tqdm.write(f"FAILED {' '.join(CASES[index][:3])}: {' '.join(message.split())[:600]}")
            sys.stdout.flush()
    print_summary(results)
    for message, count in refusals.most_common():
        print(f"The chip refused {count} calls: {message}")
    for part in ("results", "gradients") if options.precision else ():
        close, far = calls.pop((part, True), 0), calls.pop((part, False), 0)
        print(f"As a whole, the {part} of {close} of {close + far} calls are within 2 roundings.")
    print(
        f"\nThe CPU refused {calls['refused']} of {calls.total()} calls; at most {MOST_REFUSED:.0%} may be."
    )
    # A few entries are refused by the CPU in most forms, so a small selection proves nothing.
    too_many = len(results) >= 100 and calls["refused"] > MOST_REFUSED * calls.total()
    return too_many or any(outcome == "FAILED" for _, outcome, *_ in results)


if __name__ == "__main__":
    sys.exit(main())
