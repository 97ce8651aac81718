"""The names that vllm-ascend imports for every model."""

from anypu._integration.substitutes import absent

_WHY = "its kernel is written in AscendC, and anypu has no substitute for it."

causal_conv1d_fn = absent("fla_npu.ops.ascendc.causal_conv1d_fn", _WHY)
causal_conv1d_update = absent("fla_npu.ops.ascendc.causal_conv1d_update", _WHY)
recurrent_gated_delta_rule = absent("fla_npu.ops.ascendc.recurrent_gated_delta_rule", _WHY)
chunk_kda_fwd = absent("fla_npu.ops.ascendc.chunk_kda_fwd", _WHY)
recurrent_kda = absent("fla_npu.ops.ascendc.recurrent_kda", _WHY)
