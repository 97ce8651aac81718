#pragma once

#include "vendor_ops/framework/call.h"

// What a call of npu_fusion_attention or its gradient asks for, whatever its layout and sparse mode.
namespace anypu::vendor_ops::attention {

// Each softmax statistic is stored this many times over.
inline constexpr int64_t kStatisticCopies = 8;

enum class InputLayout { kBSH, kSBH, kBSND, kBNSD, kTND };

// Under TND the batch is 1 and the lengths count all tokens.
struct Shapes {
  // Checks every argument that the two directions share.
  explicit Shapes(const Call& call);

  c10::SymDimVector output() const;
  c10::SymDimVector statistics() const;

  InputLayout layout;
  int64_t heads;
  c10::SymInt batch, queries, keys, key_heads, value_width;
};

// Query i sees key j if j - i is in [lowest, highest] or j < prefix, unless a full mask hides it.
struct Sequence {
  int64_t batch;
  int64_t first_query, queries;
  int64_t first_key, keys;
  int64_t lowest, highest, prefix;
};

// Checks the length lists and the prefixes.
std::vector<Sequence> sequences_of(const Call& call, const Shapes& shapes);

// The mask whose values count, or an undefined tensor. A compressed mask only stands for its sparse mode.
Tensor full_mask(const Call& call);

// A view as [batch, heads, length, width].
Tensor by_heads(const Tensor& tensor, InputLayout layout, int64_t heads);

// A view of one sequence in contiguous softmax statistics, as [heads, queries, copies].
Tensor statistics_of(const Call& call, const Shapes& shapes, const Tensor& all, const Sequence& sequence);

}  // namespace anypu::vendor_ops::attention
