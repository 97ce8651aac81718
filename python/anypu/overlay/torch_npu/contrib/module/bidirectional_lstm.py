import torch

from .._checks import warn_deprecated


class BiLSTM(torch.nn.Module):
    """One LSTM for each direction, over [time, batch, features]."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        warn_deprecated("BiLSTM", "torch.nn.LSTM with bidirectional=True")
        self.fw_rnn = torch.nn.LSTM(input_size, hidden_size)
        self.bw_rnn = torch.nn.LSTM(input_size, hidden_size)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.fw_rnn(inputs)[0], self.bw_rnn(inputs.flip(0))[0].flip(0)], 2)
