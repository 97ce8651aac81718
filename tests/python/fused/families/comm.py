from fused.calls import GROUP, ones, ops, with_value

OPTIONS = {
    "npu::npu_mm_all_reduce_base": {"hcom": GROUP},
}


CASES = {
    "npu_mm_all_reduce_base empty": with_value(
        lambda rows: ops.npu_mm_all_reduce_base(ones(rows, 4), ones(4, 4), GROUP), 0, 1
    ),
}
MISSING = [(lambda: ops.npu_mm_all_reduce_base(ones(2, 4), ones(4, 4), GROUP), {"A3"})]
# It takes three processes, so test_limits.py has it.
ELSEWHERE = ["npu_mm_all_reduce_base ranks"]
