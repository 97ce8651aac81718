from collections import Counter
from collections.abc import Hashable


class MasksAhead:
    """The vendor draws a step's masks ahead of it, as many of each kind as earlier steps have asked for.

    A call that finds none drops nothing. This only counts them, and each is drawn when it is used.
    """

    def __init__(self) -> None:
        self._wanted: Counter[Hashable] = Counter()
        self._left: Counter[Hashable] = Counter()

    def take(self, kind: Hashable) -> bool:
        if self._left[kind] == 0:
            self._wanted[kind] += 1
            return False
        self._left[kind] -= 1
        return True

    def refill(self, *_: object) -> None:
        self._left = self._wanted.copy()
