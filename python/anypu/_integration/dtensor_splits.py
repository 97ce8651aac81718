"""The splits of a vendor operator, as DTensor's placements on one dimension of a mesh."""

from typing import Any, NamedTuple

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from anypu._native import C


class Split(NamedTuple):
    """As in src/vendor_ops/framework/output.h."""

    arguments: dict[str, int]
    results: list[int]
    counted_by: str

    def of_argument(self, name: str) -> Placement:
        return Shard(self.arguments[name]) if name in self.arguments else Replicate()

    def of_result(self, index: int) -> Placement:
        place = self.results[index] if index < len(self.results) else -1
        return Shard(place) if place >= 0 else Partial() if place == C.vendor_ops.PARTIAL else Replicate()


REPLICATED = Split({}, [], "")


def splits_of(overload: Any, arguments: dict[str, Any]) -> list[Split]:
    return [Split(*each) for each in overload.splits(arguments)]
