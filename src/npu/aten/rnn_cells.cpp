// PyTorch's LSTM and GRU call these on every accelerator, and the CPU has no kernel for them.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>

#include "npu/aten/registration.h"
#include "npu/kernels/library.h"

namespace anypu::npu {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

Tensor with_bias(const Tensor& gates, const OptionalTensor& bias) {
  return is_given(bias) ? gates + *bias : gates;
}

void check_gates(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& state, int64_t count) {
  TORCH_CHECK(state.dim() == 2 && input_gates.sizes() == hidden_gates.sizes() &&
                  input_gates.sizes() == c10::IntArrayRef({state.size(0), count * state.size(1)}),
              "Expected both gate tensors to hold ", count, " gates for a state of size ", state.sizes(),
              ", but got ", input_gates.sizes(), " and ", hidden_gates.sizes());
}

// The workspace holds the activated input, forget, cell and output gates.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cell, const OptionalTensor& input_bias,
                                             const OptionalTensor& hidden_bias) {
  check_gates(input_gates, hidden_gates, cell, 4);
  Tensor workspace = with_bias(input_gates, input_bias) + with_bias(hidden_gates, hidden_bias);
  const auto gate = workspace.unsafe_chunk(4, 1);
  workspace.narrow(1, 0, 2 * cell.size(1)).sigmoid_();
  gate[2].tanh_();
  gate[3].sigmoid_();
  Tensor next_cell = (gate[1] * cell).addcmul_(gate[0], gate[2]);
  return {gate[3] * next_cell.tanh(), next_cell, workspace};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(const OptionalTensor& grad_hidden,
                                                      const OptionalTensor& grad_next_cell,
                                                      const Tensor& cell, const Tensor& next_cell,
                                                      const Tensor& workspace, bool has_bias) {
  if (!is_given(grad_hidden) && !is_given(grad_next_cell)) return {};
  const auto gate = workspace.unsafe_chunk(4, 1);
  const Tensor squashed = next_cell.tanh();
  const Tensor from_hidden = is_given(grad_hidden) ? *grad_hidden : at::zeros_like(next_cell);
  const Tensor total = with_bias(at::tanh_backward(from_hidden * gate[3], squashed), grad_next_cell);
  Tensor grad_gates = at::cat(
      {at::sigmoid_backward(total * gate[2], gate[0]), at::sigmoid_backward(total * cell, gate[1]),
       at::tanh_backward(total * gate[0], gate[2]), at::sigmoid_backward(from_hidden * squashed, gate[3])},
      1);
  return {grad_gates, total * gate[1], has_bias ? grad_gates.sum(0) : Tensor()};
}

// The workspace holds the reset, update and new gates, the old state, and the state's share of the new gate.
std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& hidden, const OptionalTensor& input_bias,
                                    const OptionalTensor& hidden_bias) {
  check_gates(input_gates, hidden_gates, hidden, 3);
  const auto from_input = with_bias(input_gates, input_bias).unsafe_chunk(3, 1);
  const auto from_hidden = with_bias(hidden_gates, hidden_bias).unsafe_chunk(3, 1);
  const Tensor reset = (from_input[0] + from_hidden[0]).sigmoid_();
  const Tensor update = (from_input[1] + from_hidden[1]).sigmoid_();
  const Tensor fresh = from_input[2].addcmul(reset, from_hidden[2]).tanh_();
  return {fresh.addcmul(update, hidden - fresh), at::cat({reset, update, fresh, hidden, from_hidden[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad,
                                                                     const Tensor& workspace, bool has_bias) {
  const auto saved = workspace.unsafe_chunk(5, 1);
  const Tensor &reset = saved[0], &update = saved[1], &fresh = saved[2], &hidden = saved[3];
  const Tensor grad_hidden = grad * update;
  const Tensor grad_fresh = at::tanh_backward(grad - grad_hidden, fresh);
  const Tensor grad_reset = at::sigmoid_backward(grad_fresh * saved[4], reset);
  const Tensor grad_update = at::sigmoid_backward(grad * (hidden - fresh), update);
  const Tensor to_input = at::cat({grad_reset, grad_update, grad_fresh}, 1);
  const Tensor to_hidden = at::cat({grad_reset, grad_update, grad_fresh * reset}, 1);
  return {to_input, to_hidden, grad_hidden, has_bias ? to_input.sum(0) : Tensor(),
          has_bias ? to_hidden.sum(0) : Tensor()};
}

}  // namespace

void register_rnn_cells() {
  kernel_library()
      .impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell))
      .impl("_thnn_fused_lstm_cell_backward_impl", TORCH_FN(lstm_cell_backward))
      .impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell))
      .impl("_thnn_fused_gru_cell_backward", TORCH_FN(gru_cell_backward));
}

}  // namespace anypu::npu
