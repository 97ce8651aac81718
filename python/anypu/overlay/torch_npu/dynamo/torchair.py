"""Makes this path lead to `torchair` and its modules, and not to second copies of their classes."""

import importlib
import sys

importlib.import_module("torchair")
for _name, _module in list(sys.modules.items()):
    if _name.partition(".")[0] == "torchair":
        sys.modules[f"{__package__}.{_name}"] = _module
