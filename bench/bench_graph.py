"""Replaying 1,000 tiny operators against launching them."""

from interleave import Side, compare

if __name__ == "__main__":
    launched, replayed = compare("1,000 tiny adds", [Side("npu", ()), Side("npu", (), graphed=True)])
    print(f"\na graph of 1,000 tiny adds is {launched.over(replayed):.1f} times faster than launching them")
