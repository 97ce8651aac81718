from fused.calls import f16, f32, ones, ops, vary

ADAM = {"beta1_power": 0.9, "beta2_power": 0.9, "lr": 0.1, "beta1": 0.9, "beta2": 0.9, "epsilon": 1e-8}
OPTIONS = {
    "npu::npu_apply_adam.out": ADAM | {"use_locking": False, "use_nesterov": False},
    "npu::npu_apply_adam_w.out": ADAM | {"weight_decay": 0.1, "max_grad_norm": None, "maximize": False},
    "npu::npu_bert_apply_adam.out": {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "epsilon": 1e-8}
    | {"max_grad_norm": 1.0, "global_grad_norm": 2.0, "weight_decay": 0.1},
}
# The first only raises, and the others give zeros.
UNSAMPLED = ["npu::npu_bert_apply_adam", "npu::npu_alloc_float_status", "npu::npu_clear_float_status"]
SIZES = {
    "npu::npu_sign_bits_pack": {"signs": 32},
}
SPLITS = {
    "npu_apply_adam.out": (2,),
    "npu_bert_apply_adam.out": (2,),
    "npu_apply_adam_w.out": (2, 2),
}


def adam(grad, decay):
    options = {"weight_decay": 0.1, "max_grad_norm": None, "amsgrad": False, "maximize": False}
    options = options if decay else {"use_locking": False, "use_nesterov": False}
    operator = ops.npu_apply_adam_w if decay else ops.npu_apply_adam
    return operator(**ADAM, grad=ones(4, dtype=grad), **options, out=list(ones(3, 4, dtype=f32)))


CASES = {
    "npu_apply_adam_w.out dtypes": vary(adam, "grad", f16, f32, decay=True),
    "npu_apply_adam.out dtypes": vary(adam, "grad", f16, f32, decay=False),
}
MISSING = [(lambda: ops.npu_sign_bits_pack(ones(8), 1), {"950"})]
