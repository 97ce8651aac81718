"""`npu-smi info`, in the forms that frameworks parse. It shows no figure that only a card could give."""

import argparse
import sys

import _anypu_launch._options as _options

# The earliest driver that frameworks accept for everything that they use.
DRIVER_VERSION = "25.3.rc1"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="npu-smi", description=__doc__)
    parser.add_argument("command", choices=["info"])
    parser.add_argument("-l", action="store_true", help="count the devices")
    parser.add_argument("-t", choices=["board"], help="show one device's board")
    parser.add_argument("-i", type=int, default=0, help="the device for -t")
    arguments = parser.parse_args(argv)
    count, chip, capacity = _options.describe_devices()
    if arguments.l:
        print(f"\tTotal Count                    : {count}")
        for index in range(count):
            print(f"\n\tNPU ID                         : {index}\n\tChip Count                     : 1")
    elif arguments.t:
        if not 0 <= arguments.i < count:
            parser.error(f"there is no device {arguments.i}; the count is {count}")
        print(f"\tNPU ID                         : {arguments.i}\n\tProduct Name                   : {chip}")
        print(f"\tSoftware Version               : {DRIVER_VERSION}")
    else:
        print(f"npu-smi {DRIVER_VERSION} (anypu's virtual devices)\n{'NPU':5}{'Name':14}HBM(MB)")
        for index in range(count):
            print(f"{index:<5}{chip:14}{capacity >> 20}")


if __name__ == "__main__":
    main(sys.argv[1:])
