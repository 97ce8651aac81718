"""Entries of PyTorch's databases that do not pass, each with its reason. One that passes fails the run."""

# (entry, dtype or "errors", or "*" for all of them): reason
EXPECTED_FAILURES = {
    (name, "complex64"): "PyTorch's derivative of the fused cells refuses complex numbers, as it does on CUDA"
    for name in ("nn.GRU", "nn.GRUCell", "nn.LSTM", "nn.LSTMCell")
}
