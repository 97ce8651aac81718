"""`torch_npu_run`: torchrun, with the vendor's option for its own store."""

import argparse
from collections.abc import Sequence

from torch.distributed import run as torchrun
from torch.distributed.argparse_util import env
from torch.distributed.elastic.multiprocessing.errors import record

__all__ = ["parse_args"]


def parse_args(args: Sequence[str] | None) -> argparse.Namespace:
    parser = torchrun.get_args_parser()
    parser.add_argument(
        "--enable_tiered_parallel_tcpstore",
        action=env,
        type=str,
        default="false",
        help="A hint: on cards, each host's ranks then reach the store through their agent.",
    )
    return parser.parse_args(args)


@record
def _main(args: Sequence[str] | None = None) -> None:
    options = parse_args(args)
    # The vendor replaces any chosen rendezvous by its own, which meets at a fixed address as this one does.
    options.rdzv_backend = "static"
    torchrun.run(options)


if __name__ == "__main__":
    _main()
