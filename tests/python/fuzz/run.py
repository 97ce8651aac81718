"""Runs the random programs of programs.py, under whatever options the device has. It needs two devices."""

import argparse
import warnings

import torch
from tqdm import trange

from fuzz.programs import check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--backends", default="inductor,npugraphs,aot_eager", help="of torch.compile")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # A function that went past the limit would run eagerly, and test nothing.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    for seed in trange(options.first, options.first + options.programs, unit="program", disable=None):
        check(seed, options.backends.split(","))
    print(options.programs, "programs agree with the CPU")


if __name__ == "__main__":
    main()
