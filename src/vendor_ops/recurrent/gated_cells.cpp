// One layer of an LSTM or a GRU, with the gates of every step. Weights are [inputs, gates], and time comes
// first. The wrappers pass none of their flags on, except the LSTM's direction and mask.

#include <ATen/ops/stack.h>
#include <c10/util/FunctionRef.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/recurrent/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Calls `step` with each time's part of `inputs`, and stacks what it returns. Only the first results have a
// gradient.
Tensors run_through_time(const Tensor& inputs, at::ScalarType dtype, size_t differentiable,
                         c10::function_ref<Tensors(const Tensor&)> step) {
  ANYPU_EXPECT(inputs.sym_size(0) > 0, "input must have at least one step");
  std::vector<Tensors> histories;
  for (const Tensor& input : inputs.unbind(0)) {
    const Tensors latest = step(input);
    histories.resize(latest.size());
    for (size_t i = 0; i < latest.size(); ++i)
      histories[i].push_back(i < differentiable ? latest[i] : latest[i].detach());
  }
  Tensors results;
  for (const Tensors& history : histories) results.push_back(at::stack(history).to(dtype));
  return results;
}

// A layer's state, with or without a first dimension for the one layer.
Tensor first_state(const char* name, const Tensor& state, const c10::SymInt& batch,
                   const c10::SymInt& width) {
  vendor_ops::expect_shape(name, state, {{1, batch, width}, {batch, width}});
  return as_float(state).reshape_symint({batch, width});
}

// `inputs` has been multiplied by its weights. The results are y, h, c, the gates i, j, f and o, and tanh(c).
Tensors run_lstm(const Tensor& inputs, const Tensor& weight, const Tensor& first_h, const Tensor& first_c,
                 at::ScalarType dtype) {
  const Tensor recurrent = as_float(weight);
  Tensor h = first_state("h", first_h, inputs.sym_size(1), weight.sym_size(0));
  Tensor c = first_state("c", first_c, inputs.sym_size(1), weight.sym_size(0));
  return run_through_time(inputs, dtype, 3, [&](const Tensor& input) -> Tensors {
    const Tensors gates = input.addmm(h, recurrent).chunk(4, 1);
    const Tensor i = gates[0].sigmoid(), f = gates[1].sigmoid(), j = gates[2].tanh(), o = gates[3].sigmoid();
    c = f * c + i * j;
    const Tensor squashed = c.tanh();
    h = o * squashed;
    return {h, h, c, i, j, f, o, squashed};
  });
}

const Define<NpuLstm> kLstmLayer({
    .contract =
        R"(input: float[steps, batch, features], bias: float[4*width], weight: float[both, 4*width], h: float, c: float,
                   flag_seq = False)",
    .check =
        [](const auto&, Sizes& sizes) {
          ANYPU_EXPECT(sizes["width"] > 0 && sizes["both"] == sizes["features"] + sizes["width"],
                       "weight must have a row for each of the ", sizes["features"], " features and ",
                       sizes["width"], " hidden units");
        },
    .compose =
        [](const NpuLstm& a) {
          const c10::SymInt features = a.input.sym_size(2);
          const Tensor inputs =
              as_float(a.input).matmul(as_float(a.weight.slice_symint(0, 0, features))) + a.bias;
          Tensors results = run_lstm(a.direction ? inputs.flip(0) : inputs,
                                     a.weight.slice_symint(0, features), a.h, a.c, a.input.scalar_type());
          for (Tensor& result : results) result = a.direction ? result.flip(0) : result;
          return results;
        },
});

const Define<NpuLstmCell> kLstmCell({
    .contract =
        R"(input: float[batch, features], h: float[batch, width], c: float[batch, width], w_ih: float[features, 4*width],
                   w_hh: float[width, 4*width], b_ih: float[4*width], b_hh: float[4*width])",
    .check = [](const auto& a,
                Sizes&) { ANYPU_EXPECT(!a.b_ih.defined() || a.b_hh.defined(), "b_ih needs b_hh"); },
    .compose =
        [](const NpuLstmCell& a) {
          Tensor inputs = as_float(a.input).mm(as_float(a.w_ih));
          if (a.b_ih.defined()) inputs = inputs + a.b_ih + a.b_hh;
          Tensors results = run_lstm(inputs.unsqueeze(0), a.w_hh, a.h, a.c, a.input.scalar_type());
          for (const int state : {1, 2}) results[state] = results[state].squeeze(0);
          return results;
        },
});

// The results are y, h, the update and reset gates, the candidate, and the hidden state's part of that.
const Define<NpuGru> kGruLayer({
    .contract =
        R"(input: float[steps, batch, features], bias_input: float[3*width], bias_hidden: float[3*width],
                   weight_input: float[features, 3*width], weight_hidden: float[width, 3*width], hx: float)",
    .compose =
        [](const NpuGru& a) {
          const Tensor recurrent = as_float(a.weight_hidden), bias = as_float(a.bias_hidden);
          Tensor h = first_state("hx", a.hx, a.input.sym_size(1), recurrent.sym_size(0));
          const Tensor inputs = as_float(a.input).matmul(as_float(a.weight_input)) + a.bias_input;
          return run_through_time(inputs, a.bias_input.scalar_type(), 2, [&](const Tensor& input) -> Tensors {
            const Tensors outer = input.chunk(3, 1), inner = bias.addmm(h, recurrent).chunk(3, 1);
            const Tensor reset = (outer[0] + inner[0]).sigmoid(), update = (outer[1] + inner[1]).sigmoid();
            const Tensor candidate = (outer[2] + reset * inner[2]).tanh();
            h = candidate + update * (h - candidate);
            return {h, h, update, reset, candidate, inner[2]};
          });
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
