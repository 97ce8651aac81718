"""Keeps a program's TF32 switches from the GPU. A card reads none of them; allow_hf32 sets the real ones."""

from types import ModuleType


def keep_tf32_switches_apart(torch: ModuleType) -> None:
    native = torch._C
    set_matmul, set_precision = native._set_float32_matmul_precision, native._set_fp32_precision_setter
    get_precision = native._get_fp32_precision_getter
    matmul, convolutions = native._get_float32_matmul_precision(), native._get_cudnn_allow_tf32()
    precisions: dict[tuple[str, str], str] = {}

    def remember_matmul(precision: str) -> None:
        nonlocal matmul
        if precision not in ("highest", "high", "medium"):
            return set_matmul(precision)
        matmul = precision

    def remember_convolutions(allowed: bool) -> None:
        nonlocal convolutions
        convolutions = allowed

    def remember_precision(backend: str, operation: str, precision: str) -> None:
        if backend == "mkldnn" or precision not in ("none", "ieee", "tf32"):
            return set_precision(backend, operation, precision)
        precisions[backend, operation] = precision

    vars(native).update(
        _get_float32_matmul_precision=lambda: matmul,
        _set_float32_matmul_precision=remember_matmul,
        _get_cublas_allow_tf32=lambda: matmul != "highest",
        _set_cublas_allow_tf32=lambda allowed: remember_matmul("high" if allowed else "highest"),
        _get_cudnn_allow_tf32=lambda: convolutions,
        _set_cudnn_allow_tf32=remember_convolutions,
        _get_fp32_precision_getter=lambda *key: precisions.get(key) or get_precision(*key),
        _set_fp32_precision_setter=remember_precision,
    )
    # This one took hold of its two functions on import.
    switch = vars(type(torch.backends.cudnn))["allow_tf32"]
    switch.getter, switch.setter = native._get_cudnn_allow_tf32, remember_convolutions
