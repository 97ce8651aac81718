#pragma once

#include <ATen/core/Tensor.h>

#include "npu/kernels/generator.h"
#include "vendor_ops/cores/attention/sequences.h"

// Attention in float32, a few rows of scores at a time, so that memory grows linearly with the length. Its
// tensors are views as [batch, heads, length, width], and the caller has checked their shapes.
namespace anypu::vendor_ops::attention {

using at::Tensor;

// What a program gets that asks for a workspace. The scratch is the stream's, so the size means nothing.
inline constexpr int64_t kWorkspaceBytes = 512;

// Turns stored keys or values into (stored + offset) * scale. Both are [sequences, heads, length, width],
// where any may be 1 to broadcast, and either may be undefined.
struct Dequantization {
  Tensor scale, offset;
};

struct Problem {
  // The query may have several heads for each of the key's.
  Tensor query, key, value;
  Sequences sequences;
  double scale = 1;

  // More width for the key, which a cache keeps apart. The query has both parts. Forward only.
  Tensor key_tail;
  // With it, the batch of the keys and values is the blocks of a cache, and their width may have two
  // dimensions. Each row lists the blocks of one sequence. Forward only.
  Tensor block_table;
  // Forward only.
  Dequantization key_steps, value_steps;

  // These two are [queries, keys], or have four dimensions. Any but the last may be 1 to broadcast, and the
  // last two may be larger than a sequence. Nonzero in the mask hides a key.
  Tensor bias, mask;
  double bias_scale = 1;
  // One more unscaled logit for each head's softmax, with no value.
  Tensor sink;

  // The share of the weights that dropout leaves. Equal numbers and shapes drop the same ones in both
  // directions.
  double keep = 1;
  npu::RandomDraw numbers;
  // If defined, it decides in place of the numbers: a bit for each of [heads, queries, keys], sequence after
  // sequence.
  Tensor dropout_mask;

  // How many queries and keys each entry of the mask stands for.
  int64_t mask_rows = 1, mask_keys = 1;

  // For causal attention, a bias by how far a key lies before the diagonal through the last query and key:
  // [sequences or 1, heads, distances]. It shares `bias_scale`, and has no gradient.
  Tensor bias_by_distance;
};

// What the forward pass writes and the backward pass reads.
struct Softmax {
  // A view of one sequence's statistics, as [heads, queries, copies].
  Tensor rows_of(const Tensor& statistics, const Sequence& sequence) const;

  Tensor output;
  // Each row's greatest score, and its sum of exp(score - max), as often as the width says. A row that sees
  // no key has the sum 0. The backward pass may be given those of more keys than it has, as in ring
  // attention.
  Tensor max, sum;
  // They are views of contiguous [tokens, heads, copies], in which each sequence is head-major all the same.
  bool sequences_are_head_major = false;
};

// Undefined for a bias or sink that is not there, or whose gradient is not wanted.
struct Gradients {
  Tensor query, key, value, bias, sink;
};

// Tokens that belong to no sequence get zeros.
void attend(const Problem& problem, const Softmax& softmax);
void attend_backward(const Problem& problem, const Softmax& softmax, const Tensor& grad,
                     const Gradients& gradients);

// The first `length` tokens in these blocks of a cache, as [heads, length, width]. It reads no other block.
Tensor tokens_in_blocks(const Tensor& cache, const Tensor& blocks, int64_t length);

// Whether the sequences leave none of the tensors' queries, or keys, out.
bool covers_queries(const Problem& problem);
bool covers_keys(const Problem& problem);

}  // namespace anypu::vendor_ops::attention
