"""What the tests of all operators need to know of each family. Its module has any of these names.

OPTIONS, SIZES   What a contract leaves open in a sample: options without a default, and restricted sizes
written_by_hand  Yields names and arguments, for operators whose results follow from more than a contract says
UNSAMPLED        Operators that the tests of all cannot call, such as one that waits. Each has its own test
SPLITS           How many ways there are to split each of an operator's samples among ranks
CASES            A call that crosses a limit and one that comes close. The key is the row's first operator and
                 its name, and then the series where rows differ
ELSEWHERE        The keys of limits that another test crosses
MISSING          Calls of operators whose kernels some series lack, each with those series
"""

import importlib
import pkgutil

MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]


def merged(name):
    return {key: value for module in MODULES for key, value in getattr(module, name, {}).items()}


def joined(name):
    return [item for module in MODULES for item in getattr(module, name, ())]


def written_by_hand():
    return [call for module in MODULES for call in getattr(module, "written_by_hand", list)()]
