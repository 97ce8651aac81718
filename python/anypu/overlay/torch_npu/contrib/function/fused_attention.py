"""BERT's self-attention for the 310P and 910A. Both forms rest on an operator that is absent."""

from typing import NoReturn

from ...utils._error_code import unsupported

_WHY = "the maths of its operator npu_fused_attention_score_fwd is not published. Use npu_fusion_attention"


def npu_fused_attention(*_: object, **__: object) -> NoReturn:
    raise unsupported("torch_npu.contrib.npu_fused_attention", _WHY)


def npu_fused_attention_with_layernorm(*_: object, **__: object) -> NoReturn:
    raise unsupported("torch_npu.contrib.npu_fused_attention_with_layernorm", _WHY)
