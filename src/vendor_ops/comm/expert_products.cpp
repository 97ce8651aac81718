// The experts' products, with the exchange that brings their tokens or takes them back. A shared expert's
// product may run beside it.

#include <algorithm>

#include <ATen/ops/tensor.h>

#include "vendor_ops/comm/group_size.h"
#include "vendor_ops/comm/schemas.h"
#include "vendor_ops/cores/communication.h"
#include "vendor_ops/cores/products.h"
#include "vendor_ops/cores/routing.h"

namespace anypu::vendor_ops {
namespace {

// A factor's tensors, and the dtypes that the call names for them.
struct ExchangedOperand {
  Factor left(const char* name) const {
    return Factor(Factor::kLeft, name, values, code).scale_by("its scale", scale, scale_code);
  }

  Tensor values, scale;
  std::optional<int64_t> code, scale_code;
};

// Both lists of counts are by rank, and then by the expert on the rank that has it.
struct ExpertProducts {
  template <typename Arguments>
  explicit ExpertProducts(const Arguments& a)
      : group(a.call.group),
        ranks(a.ep_world_size),
        sent(a.send_counts),
        received(a.recv_counts),
        x{a.gmm_x},
        weight{a.gmm_weight},
        shared_x{a.mm_x},
        shared_weight{a.mm_weight} {
    expect_group_size("ep_world_size", ranks, a.hcom);
    ANYPU_EXPECT(a.mm_x.defined() == a.mm_weight.defined(), "mm_x and mm_weight go together");
    if constexpr (requires { a.gmm_x_scale; }) {
      read_scales(a);
    } else {
      if (a.trans_gmm_weight) weight.values = a.gmm_weight.mT();
      if (a.trans_mm_weight && a.mm_weight.defined()) shared_weight.values = a.mm_weight.mT();
      dtype = a.gmm_x.scalar_type();
      if (a.mm_x.defined()) shared_dtype = a.mm_x.scalar_type();
    }
  }

  template <typename Arguments>
  void read_scales(const Arguments& a) {
    const auto read = [](ExchangedOperand& operand, const char* name, const Tensor& scale,
                         std::optional<int64_t> mode, std::optional<int64_t> code,
                         std::optional<int64_t> scale_code) {
      ANYPU_EXPECT(mode == 1 || mode == 6, name, "_quant_mode must be 1 for one scale, or 6 for MX");
      ANYPU_EXPECT(scale.defined(), name, " needs its scale");
      codes::named(name, codes::held_by(name, operand.values, code).code,
                   mode == 1 ? "hifloat8" : "float8_e4m3fn|float8_e5m2|float4_e2m1fn_x2");
      ANYPU_EXPECT(mode == 1 ? scale.scalar_type() == at::kFloat && scale.dim() == 1 && scale.sym_size(0) == 1
                             : scale_code == find_dtype("float8_e8m0fnu")->code,
                   name, "_scale must be ", mode == 1 ? "one float32" : "named as torch_npu.float8_e8m0fnu");
      operand = {operand.values, scale, code, scale_code};
    };
    read(x, "gmm_x", a.gmm_x_scale, a.gmm_x_quant_mode, a.gmm_x_dtype, a.gmm_x_scale_dtype);
    read(weight, "gmm_weight", a.gmm_weight_scale, a.gmm_weight_quant_mode, a.gmm_weight_dtype,
         a.gmm_weight_scale_dtype);
    if (a.gmm_weight_quant_mode == 1) weight.scale = weight.scale.expand_symint({a.gmm_weight.sym_size(0)});
    dtype = codes::named("gmm_y_dtype", a.gmm_y_dtype, "float16|bfloat16").torch;
    if (!a.mm_x.defined()) return;
    read(shared_x, "mm_x", a.mm_x_scale, a.mm_x_quant_mode, a.mm_x_dtype, a.mm_x_scale_dtype);
    read(shared_weight, "mm_weight", a.mm_weight_scale, a.mm_weight_quant_mode, a.mm_weight_dtype,
         a.mm_weight_scale_dtype);
    ANYPU_EXPECT(a.mm_y_dtype, "mm_x needs mm_y_dtype");
    shared_dtype = codes::named("mm_y_dtype", a.mm_y_dtype, "float16|bfloat16").torch;
  }

  GroupFactors experts() const {
    GroupFactors all("gmm_weight", weight.values, weight.code);
    all.all[0].scale_by("gmm_weight_scale", weight.scale, weight.scale_code);
    return all;
  }

  Factor shared_expert() const {
    return Factor(Factor::kRight, "mm_weight", shared_weight.values, shared_weight.code)
        .scale_by("mm_weight_scale", shared_weight.scale, shared_weight.scale_code);
  }

  // Those of the experts and of the shared expert, and then the rows that arrive.
  Outputs outputs(bool returns_rows = false) const {
    const c10::SymInt count = experts().count() * ranks;
    const int64_t rows = c10::sum_integers(received);
    for (const c10::IntArrayRef counts : {sent, received}) {
      ANYPU_EXPECT(
          count == std::ssize(counts) && std::ranges::all_of(counts, [](int64_t n) { return n >= 0; }),
          "send_counts and recv_counts must each hold ", count, " counts, but one is ", counts);
    }
    ANYPU_EXPECT(x.values.sym_size(0) == c10::sum_integers(sent), "send_counts add up to ",
                 c10::sum_integers(sent), ", but gmm_x has ", x.values.sym_size(0), " rows");
    const c10::SymInt columns = products::shape_of(x.left("gmm_x"), experts(), {}).back();
    const Output none = Output::known(Tensor());
    return {Output::tensor({rows, columns}, dtype),
            shared_x.values.defined()
                ? Output::tensor(products::shape_of(shared_x.left("mm_x"), shared_expert()), shared_dtype)
                : none,
            returns_rows ? Output::tensor({rows, x.values.sym_size(1)}, x.values.scalar_type()) : none};
  }

  // The others are for the stream.
  Tensor table_of(c10::IntArrayRef counts) const {
    return at::tensor(counts, at::kLong).view({ranks, std::ssize(counts) / ranks});
  }

  Tensor exchanged(const Tensor& rows) const {
    return communication::exchange_rows(*group, codes::as_plain(rows), integers_in(table_of(sent).sum(1)),
                                        integers_in(table_of(received).sum(1)));
  }

  Tensor order_for(c10::IntArrayRef counts) const {
    return routing::order_by_expert(table_of(counts)).to(x.values.device());
  }

  Tensor times_experts(const ExchangedOperand& rows, c10::IntArrayRef counts) const {
    return products::multiply(
        rows.left("gmm_x"), experts(), {},
        read_groups("the counts", table_of(counts).sum(0), kSizes, rows.values.size(0)));
  }

  Tensor shared_product() const {
    return shared_x.values.defined() ? products::multiply(shared_x.left("mm_x"), shared_expert(), {})
                                     : Tensor();
  }

  Tensors exchange_and_multiply() const {
    const Tensor order = order_for(received);
    const auto fetched = [&](const Tensor& rows) {
      return exchanged(rows).index_select(0, order).view(rows.scalar_type());
    };
    ExchangedOperand rows = x;
    rows.values = fetched(x.values);
    if (x.scale.defined() && x.scale.dim() > 1) rows.scale = fetched(x.scale);
    return {times_experts(rows, received), shared_product(), rows.values};
  }

  Tensors multiply_and_exchange() const {
    return {exchanged(times_experts(x, sent).to(dtype).index_select(0, order_for(sent).argsort())),
            shared_product()};
  }

  const Group* group;
  int64_t ranks;
  c10::IntArrayRef sent, received;
  ExchangedOperand x, weight, shared_x, shared_weight;
  at::ScalarType dtype = at::kHalf, shared_dtype = at::kHalf;
};

template <typename Arguments>
Operator<Arguments> exchange_and_multiply(const char* contract) {
  return {.contract = contract,
          .prepare = [](const Arguments& a) { return ExpertProducts(a).outputs(a.permute_out_flag); },
          .reference = [](const Arguments& a) { return ExpertProducts(a).exchange_and_multiply(); }};
}

template <typename Arguments>
Operator<Arguments> multiply_and_exchange(const char* contract) {
  return {.contract = contract,
          .prepare = [](const Arguments& a) -> Outputs {
            const Outputs all = ExpertProducts(a).outputs();
            return {all[0], all[1]};
          },
          .reference = [](const Arguments& a) { return ExpertProducts(a).multiply_and_exchange(); }};
}

#define ANYPU_EXPERT_PRODUCTS_CONTRACT                                                          \
  "gmm_x: any[rows, inner], gmm_weight: any[experts, first, second], mm_x: any[tokens, width]," \
  "mm_weight: any[third, fourth], unsupported('the manual rules it out': send_counts_tensor, "  \
  "recv_counts_tensor)"
#define ANYPU_HALF_PRODUCTS_CONTRACT \
  ANYPU_EXPERT_PRODUCTS_CONTRACT     \
  ", gmm_x: float16|bfloat16, gmm_weight: gmm_x, mm_x: float16|bfloat16, mm_weight: mm_x"

const Define kAlltoallvGmm(exchange_and_multiply<NpuAlltoallvGmm>(ANYPU_HALF_PRODUCTS_CONTRACT));
const Define kGmmAlltoallv(multiply_and_exchange<NpuGmmAlltoallv>(ANYPU_HALF_PRODUCTS_CONTRACT));
const Define kAlltoallvQuantGmm(exchange_and_multiply<NpuAlltoallvQuantGmm>(ANYPU_EXPERT_PRODUCTS_CONTRACT));
const Define kQuantGmmAlltoallv(multiply_and_exchange<NpuQuantGmmAlltoallv>(
    ANYPU_EXPERT_PRODUCTS_CONTRACT
    ", comm_quant_mode = 0|None, unsupported('no source says what it does': comm_quant_scale)"));

}  // namespace
}  // namespace anypu::vendor_ops
