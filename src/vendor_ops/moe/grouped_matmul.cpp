#include <algorithm>

#include "npu/device/formats.h"
#include "npu/kernels/executor.h"
#include "npu/rules/arguments.h"
#include "vendor_ops/cores/gates.h"
#include "vendor_ops/moe/inner_groups.h"
#include "vendor_ops/moe/schemas.h"

namespace anypu::vendor_ops {
namespace {

enum GroupType : int64_t { kUngrouped = -1, kAlongRows = 0, kAlongContraction = 2 };

// What only the overload with a tensor `group_list` can name.
struct NamedDtypes {
  std::optional<int64_t> x, weight, scale, per_token_scale;
};

NamedDtypes named_dtypes(const NpuGroupedMatmul& a) {
  return {a.x_dtype, a.weight_dtype, a.scale_dtype, a.per_token_scale_dtype};
}
NamedDtypes named_dtypes(const NpuGroupedMatmulList& /*a*/) { return {}; }

// A float32 weight beside a scale is what npu_convert_weight_to_int4pack makes of float4.
template <typename Arguments>
std::optional<int64_t> code_of_weights(const Arguments& a) {
  const bool is_float4 =
      !a.antiquant_scale.empty() && !a.weight.empty() && a.weight[0].scalar_type() == at::kFloat;
  return is_float4 ? find_dtype("float4_e2m1fn_x2")->code : named_dtypes(a).weight;
}

struct GroupedMatmul {
  // The two overloads differ in whether `group_list` is a tensor.
  template <typename Arguments>
  explicit GroupedMatmul(const Arguments& a)
      : x(a.x),
        weight(a.weight),
        bias(a.bias),
        list(a.call.argument("group_list")),
        one_output(a.split_item >= 2),
        type(a.group_type.value_or(list.isNone() ? kUngrouped : kAlongRows)),
        list_type(one_output ? a.group_list_type.value_or(kTotals) : kTotals),
        activation(static_cast<FusedActivation>(a.act_type.value_or(0))),
        right("weight", weight, code_of_weights(a)) {
    ANYPU_EXPECT(!x.empty(), "x must not be empty");
    ANYPU_EXPECT(a.scale.empty() || a.antiquant_scale.empty(),
                 "scale and antiquant_scale exclude each other");
    ANYPU_EXPECT(a.per_token_scale.empty() || a.per_token_scale.size() == x.size(),
                 "per_token_scale must hold one tensor for each in x");
    const NamedDtypes named = named_dtypes(a);
    for (const Tensor& part : x) left.emplace_back(Factor::kLeft, "x", part, named.x);
    dtype = a.output_dtype ? torch_dtype(*a.output_dtype, "output_dtype") : x[0].scalar_type();
    if (type == kAlongContraction && is_quantized()) {
      const auto only = [](const Tensors& scales) { return scales.empty() ? Tensor() : scales[0]; };
      inner_groups = {x[0], weight[0], only(a.per_token_scale), only(a.scale), named.x, named.weight};
      return;
    }
    for (size_t i = 0; i < a.per_token_scale.size(); ++i)
      left[i].scale_by("per_token_scale", a.per_token_scale[i], named.per_token_scale);
    right.scale_by("scale", a.scale, named.scale)
        .scale_by("antiquant_scale", a.antiquant_scale)
        .shift_by("antiquant_offset", a.antiquant_offset);
  }

  bool stacked() const { return right.is_stack(); }
  bool is_quantized() const { return right.all[0].is_quantized(); }
  // Whether the groups are parts of one `x`.
  bool splits_x() const { return !list.isNone() && x.size() == 1; }
  c10::SymInt listed_groups() const {
    return list.isTensor() ? list.toTensor().sym_size(0) : std::ssize(list.toListRef());
  }

  std::vector<Tensor> x;
  std::vector<Tensor> weight;
  std::vector<Tensor> bias;
  c10::IValue list;
  bool one_output;
  int64_t type;
  int64_t list_type;
  FusedActivation activation;
  std::vector<Factor> left;
  GroupFactors right;
  std::optional<InnerGroups> inner_groups;
  at::ScalarType dtype;
};

RowGroups groups_of(const GroupedMatmul& matmul) {
  return read_groups("group_list",
                     matmul.list.isTensor() ? integers_in(matmul.list.toTensor()) : matmul.list.toIntVector(),
                     matmul.list_type, matmul.x[0].size(matmul.type == kAlongContraction ? 1 : 0));
}

void check_grouping(const GroupedMatmul& matmul) {
  ANYPU_EXPECT(matmul.list_type >= kTotals && matmul.list_type <= kGroupAndSize,
               "group_list_type must be 0, 1 or 2, but is ", matmul.list_type);
  if (matmul.list.isNone()) return;
  ANYPU_EXPECT(matmul.type != kUngrouped, "group_type=-1 takes no group_list");
  const bool pairs = matmul.list_type == kGroupAndSize;
  if (matmul.list.isTensor()) {
    const Tensor list = matmul.list.toTensor();
    ANYPU_EXPECT(pairs ? list.dim() == 2 && list.sym_size(1) == 2 : list.dim() == 1, "group_list must be ",
                 pairs ? "[groups, 2]" : "[groups]", ", but is ", list.sym_sizes());
  }
  ANYPU_EXPECT(!pairs || (matmul.list.isTensor() && matmul.type == kAlongRows),
               "group_list_type=2 needs a tensor and group_type=0");
}

void check_factors(const GroupedMatmul& matmul) {
  if (matmul.type == kAlongContraction) {
    ANYPU_EXPECT(matmul.one_output && matmul.splits_x() && matmul.weight.size() == 1 && !matmul.stacked() &&
                     matmul.bias.empty(),
                 "group_type=2 takes one x, one 2-D weight, a group_list, no bias and split_item 2 or 3");
  } else {
    const c10::SymInt groups = matmul.splits_x() ? matmul.listed_groups() : std::ssize(matmul.x);
    ANYPU_EXPECT(groups == matmul.right.count(), "there are ", groups, " groups but ", matmul.right.count(),
                 " weights");
  }
  ANYPU_EXPECT(matmul.bias.empty() || matmul.bias.size() == matmul.weight.size(),
               "bias must hold one tensor for each in weight");
  for (size_t i = 0; i < std::max(matmul.x.size(), matmul.weight.size()); ++i) {
    const Factor& x = matmul.left[std::min(i, matmul.x.size() - 1)];
    const Factor& weight = matmul.right.all[std::min(i, matmul.weight.size() - 1)];
    ANYPU_EXPECT(
        (x.shape().size() == 2 || (!matmul.one_output && !matmul.splits_x())) && x.inner() == weight.inner(),
        "cannot multiply x of shape ", x.shape(), " by a weight of shape ", weight.shape());
    ANYPU_EXPECT(!matmul.one_output || weight.outer() == matmul.right.all[0].outer(),
                 "for one output, all weights must be equally wide");
    if (i >= matmul.bias.size()) continue;
    c10::SymDimVector shape(weight.shape());
    shape.erase(shape.end() - 2);
    ANYPU_EXPECT(matmul.bias[i].sym_sizes() == c10::SymIntArrayRef(shape), "bias must have the shape ",
                 c10::SymIntArrayRef(shape), ", but has ", matmul.bias[i].sym_sizes());
  }
}

void check_dtypes(const GroupedMatmul& matmul) {
  const Factor &x = matmul.left[0], &weight = matmul.right.all[0];
  products::check_dtypes(x, weight);
  ANYPU_EXPECT_SUPPORTED(matmul.activation == FusedActivation::kNone ||
                             (x.dtype().name == "int8" && at::isFloatingType(matmul.dtype)),
                         "act_type is supported only for x of int8 and a result of floats");
  if (!matmul.is_quantized()) return;
  codes::named("output_dtype", static_cast<int64_t>(matmul.dtype),
               x.is_integer() ? "int8|float16|bfloat16|int32" : "float16|bfloat16|float32");
  if (matmul.inner_groups) {
    matmul.inner_groups->shape(matmul.listed_groups());
    return;
  }
  ANYPU_EXPECT(weight.has_scale() || matmul.dtype == at::kInt,
               "a quantized weight needs scale or antiquant_scale, unless the result is int32");
  ANYPU_EXPECT(!products::is_split_product(x, weight) || !matmul.bias.empty(), "int8 by int4 needs a bias");
  ANYPU_EXPECT(matmul.bias.empty() || matmul.dtype != at::kInt || matmul.bias[0].scalar_type() == at::kInt,
               "a result of int32 needs a bias of int32");
  ANYPU_EXPECT(std::ranges::all_of(matmul.left, &Factor::has_separate_rows),
               "the rows of x can share neither bytes nor blocks of scales");
}

Outputs products_of(const GroupedMatmul& matmul) {
  check_grouping(matmul);
  check_factors(matmul);
  check_dtypes(matmul);
  const Tensor& x = matmul.x[0];
  const at::ScalarType dtype = matmul.dtype;
  const auto width = [&](int64_t group) { return matmul.right.all[matmul.stacked() ? 0 : group].outer(); };
  Outputs outputs;
  if (matmul.type == kAlongContraction) {
    outputs.push_back(Output::tensor({matmul.listed_groups(), x.sym_size(0), width(0)}, dtype));
  } else if (matmul.one_output) {
    c10::SymInt rows = 0;
    for (const Tensor& part : matmul.x) rows += part.sym_size(0);
    outputs.push_back(Output::tensor({rows, width(0)}, dtype));
  } else if (matmul.splits_x()) {
    // The only form whose shapes depend on values, so a tensor list makes it wait for the stream.
    for (const RowGroup& group : groups_of(matmul)) {
      outputs.push_back(Output::tensor({group.size, width(group.index)}, dtype));
    }
  } else {
    for (const Tensor& part : matmul.x) {
      c10::SymDimVector shape(part.sym_sizes());
      shape.back() = width(std::ssize(outputs));
      outputs.push_back(Output::tensor(shape, dtype));
    }
  }
  return {Output::list(std::move(outputs))};
}

void multiply_into(const Tensor& output, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const at::ScalarType dtype = output.scalar_type();
  if (x.scalar_type() == dtype && (!bias.defined() || bias.scalar_type() == dtype) && x.numel() > 0 &&
      weight.numel() > 0)
    return npu::executor().multiply({x, weight, bias.defined() ? bias.expand_as(output) : bias}, output);
  const Tensor product = as_float(x).mm(as_float(weight));
  output.copy_(bias.defined() ? product + bias : product);
}

void multiply_groups(const GroupedMatmul& matmul, Results outputs) {
  if (matmul.type == kAlongContraction) {
    for (const RowGroup& group : groups_of(matmul)) {
      const auto [index, begin, size] = group;
      if (matmul.inner_groups) {
        outputs[0][index].copy_(matmul.inner_groups->product(group));
      } else {
        multiply_into(outputs[0][index], matmul.x[0].narrow(1, begin, size),
                      matmul.weight[0].narrow(0, begin, size), {});
      }
    }
    return;
  }
  int64_t done = 0;
  const auto multiply = [&](int64_t group, size_t part, int64_t begin, int64_t size) {
    const Tensor output = matmul.one_output ? outputs[0].narrow(0, done, size) : outputs[group];
    const Tensor bias = matmul.right.part_of(matmul.bias, group);
    done += size;
    if (!matmul.is_quantized()) {
      multiply_into(output.flatten(0, -2), matmul.x[part].narrow(0, begin, size).flatten(0, -2),
                    matmul.right.part_of(matmul.weight, group), bias);
    } else if (size > 0) {
      const Factor x = matmul.splits_x() ? matmul.left[0].rows(begin, size) : matmul.left[part];
      const Tensor product = products::multiply(x, matmul.right[group], bias, matmul.dtype);
      output.copy_(codes::encode(activated(product, matmul.activation),
                                 *find_dtype(static_cast<int64_t>(matmul.dtype))));
    }
  };
  if (matmul.splits_x()) {
    for (const auto [index, begin, size] : groups_of(matmul)) multiply(index, 0, begin, size);
  } else {
    for (int64_t i = 0; i < std::ssize(matmul.x); ++i) multiply(i, i, 0, matmul.x[i].size(0));
  }
  if (matmul.one_output) outputs[0].slice(0, done).zero_();
}

// Along any matrix dimension that is not grouped.
Splits split_matrices(const GroupedMatmul& matmul) {
  const int64_t inner = matmul.x[0].dim() - 1, columns = matmul.weight[0].dim() - 1;
  if (matmul.is_quantized() || std::ranges::any_of(matmul.x, [&](auto& x) { return x.dim() != inner + 1; }))
    return {};
  if (matmul.type == kAlongContraction) return {{{{"weight", 1}}, {2}}, {{{"x", 0}}, {1}}};
  Splits splits{{{{"weight", columns}, {"bias", columns - 1}}, {inner}}};
  // Each rank would add the bias.
  if (matmul.bias.empty()) splits.push_back({{{"x", inner}, {"weight", columns - 1}}, {Split::kPartial}});
  if (matmul.list.isNone() && !matmul.one_output) {
    for (int64_t dim = 0; dim < inner; ++dim) splits.push_back({{{"x", dim}}, {dim}});
  }
  return splits;
}

bool is_transposed(const Tensor& factor) {
  return factor.stride(-2) == 1 && factor.stride(-1) == factor.size(-2);
}

Facts layout_of_factors(const GroupedMatmul& matmul) {
  int64_t longest_row = 0;
  for (const Tensors* factors : {&matmul.x, &matmul.weight}) {
    for (const Tensor& factor : *factors)
      longest_row = std::max(longest_row, factor.size(is_transposed(factor) ? -2 : -1));
  }
  const auto transposed = std::ranges::count_if(matmul.weight, is_transposed);
  return {{"x_transposed", fact(is_transposed(matmul.x[0]))},
          {"weight_transposed", fact(transposed > 0)},
          {"weights_differ", fact(transposed > 0 && transposed < std::ssize(matmul.weight))},
          {"weight_is_tiled", fact(npu::private_format_of(matmul.weight[0]).has_value())},
          {"longest_row", fact(longest_row)},
          {"is_quantized", fact(matmul.left[0].is_quantized())},
          {"has_narrow_floats", fact(matmul.is_quantized() && !matmul.right.all[0].is_integer())},
          {"result_dtype", npu::dtype_name(matmul.dtype)}};
}

template <typename Arguments>
Operator<Arguments> grouped_matmul(const char* contract) {
  return {.contract = contract,
          .prepare = [](const Arguments& a) { return products_of(GroupedMatmul(a)); },
          .splits = [](const Arguments& a) { return split_matrices(GroupedMatmul(a)); },
          .facts = [](const Arguments& a) { return layout_of_factors(GroupedMatmul(a)); },
          .compute = [](const Arguments& a, Results out) { multiply_groups(GroupedMatmul(a), out); }};
}

#define ANYPU_GROUPED_MATMUL_CONTRACT                                            \
  "unsupported('the manual rules it out': offset, activation_input,"             \
  "activation_quant_scale, activation_quant_offset), act_type = 0|1|2|4|5|None," \
  "x: x, weight: weight, split_item = 0|1|2|3|None,"

const Define<NpuGroupedMatmul> kGroupedMatmul(
    grouped_matmul<NpuGroupedMatmul>(ANYPU_GROUPED_MATMUL_CONTRACT "group_list: index, group_type = -1|0|2"));

const Define<NpuGroupedMatmulList> kGroupedMatmulList(
    grouped_matmul<NpuGroupedMatmulList>(ANYPU_GROUPED_MATMUL_CONTRACT "group_type = -1|0|2|None"));

}  // namespace
}  // namespace anypu::vendor_ops
