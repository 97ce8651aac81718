#pragma once

#include <vector>

#include "vendor_ops/cores/codes.h"

namespace anypu::vendor_ops {

// Copies each token to a row of each of its experts, and may quantize it: npu_moe_init_routing_v2.
struct TokenExpansion {
  template <typename Arguments>
  explicit TokenExpansion(const Arguments& a, std::optional<int64_t> x_dtype = {})
      : x(a.x),
        expert_idx(a.expert_idx),
        scale(a.scale),
        offset(a.offset),
        x_dtype(x_dtype),
        active_num(a.active_num),
        capacity(a.drop_pad_mode == 1 ? std::optional(a.expert_capacity) : std::nullopt),
        expert_num(a.expert_num),
        count_form(a.expert_tokens_num_type),
        must_count(a.expert_tokens_num_flag),
        quant_mode(a.quant_mode),
        lists_choices(a.row_idx_type == 1) {
    read_range(a.active_expert_range);
  }

  static constexpr const char* kContract = R"(
      x: float|int8|uint8|float8_e4m3fn|float8_e5m2[tokens, width], expert_idx: index[tokens, choices],
      drop_pad_mode = 0|1, row_idx_type = 0|1, expert_tokens_num_type = 0|1|2)";

  Outputs outputs() const;
  // Writes the map of rows and the counts. Returns the choices that are kept, and their rows.
  std::pair<at::Tensor, at::Tensor> write_indices(at::TensorList results) const;
  void compute(at::TensorList results) const;

  at::Tensor x, expert_idx, scale, offset;
  std::optional<int64_t> x_dtype;
  int64_t active_num;
  std::optional<int64_t> capacity;
  int64_t expert_num, count_form;
  bool must_count;
  int64_t quant_mode;
  // The second result lists the rows' choices, and not the choices' rows.
  bool lists_choices;
  // The active experts, and how many of them the counts list.
  int64_t start = 0, end = 0, counted = 0;

 private:
  void read_range(c10::IntArrayRef range);
  // The tokens' values and scales, for one row of each.
  std::pair<Output, Output> row_outputs() const;
  std::pair<at::Tensor, at::Tensor> rows_for(const at::Tensor& choices) const;
  void write_counts(const at::Tensor& counts, const at::Tensor& result) const;
};

}  // namespace anypu::vendor_ops
