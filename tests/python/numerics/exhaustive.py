"""Compares the encoding of every float32 and float16 value with en-dtypes, on each vector instruction set."""

import numpy as np
import torch
from en_dtypes import hifloat8 as outside

from anypu import hifloat8
from anypu._native import C

CHUNK = 1 << 20


def differences(values):
    wanted = values.astype(outside).view(np.uint8)
    widest = C.numerics.widest_instruction_set()
    total = 0
    for instruction_set in range(min(1, widest), widest + 1):
        C.numerics.use_instruction_set(instruction_set)
        total += np.count_nonzero(hifloat8.encode(torch.from_numpy(values)).numpy() != wanted)
    return total


if __name__ == "__main__":
    np.seterr(all="ignore")
    low = np.arange(CHUNK, dtype=np.uint32)
    wrong = differences(np.arange(1 << 16, dtype=np.uint16).view(np.float16))
    wrong += sum(differences((low + np.uint32(first)).view(np.float32)) for first in range(0, 1 << 32, CHUNK))
    print(f"HiFloat8: {wrong} differences from en-dtypes in all float16 and float32 values")
    raise SystemExit(int(wrong > 0))
