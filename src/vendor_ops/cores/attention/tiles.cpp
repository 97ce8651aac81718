#include "vendor_ops/cores/attention/tiles.h"

#include <algorithm>
#include <numbers>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>

#include "npu/kernels/parallel.h"
#include "vendor_ops/cores/attention/dropout.h"
#include "vendor_ops/framework/checks.h"
#include "vendor_ops/framework/dtypes.h"

namespace anypu::vendor_ops::attention {
namespace {

constexpr int64_t kTileRows = 128;
// Short sequences share a tile between heads, up to this many scores.
constexpr int64_t kTileScores = 1 << 16;
constexpr int64_t kGpuTileScores = 1 << 25;

// Low tiles skip more of a causal mask, and high ones multiply faster.
int64_t tile_rows(const Sequence& sequence) {
  return std::min(sequence.queries, sequence.keys <= 4 * kTileRows ? kTileRows / 2 : kTileRows);
}

// Entries past the sequence's length may hold anything.
Tensor blocks_of(const Problem& problem, const Sequence& sequence) {
  const int64_t size = problem.key.size(2);
  Tensor blocks =
      problem.block_table[sequence.index].narrow(0, 0, (sequence.keys + size - 1) / size).to(at::kLong);
  const Tensor wrong = blocks.masked_select((blocks < 0) | (blocks >= problem.key.size(0)));
  ANYPU_EXPECT_VALUE(wrong.numel() == 0, "the table gives sequence ", sequence.index, " the block ",
                     wrong[0].item<int64_t>(), ", but the cache has ", problem.key.size(0), " blocks");
  return blocks;
}

// The job's keys or values in float32, with a head for each of its query heads.
Tensor for_each_head(const Tiling& tiling, const Job& job, const Tensor& tensor,
                     const Dequantization& steps = {}) {
  const Sequence& sequence = job.sequence;
  const int64_t group = tiling.problem.query.size(1) / tensor.size(1);
  const int64_t first = job.first_head / group;
  const int64_t count = (job.first_head + job.heads - 1) / group + 1 - first;
  Tensor own = tensor.narrow(1, first, count);
  if (tiling.problem.block_table.defined()) {
    own = tokens_in_blocks(own, tiling.blocks[sequence.index], sequence.keys);
  } else {
    own = own[sequence.batch].narrow(1, sequence.first_key, sequence.keys);
  }
  const auto own_part = [&](const Tensor& all) {
    Tensor part = all[all.size(0) == 1 ? 0 : sequence.index];
    if (part.size(0) > 1) part = part.narrow(0, first, count);
    return part.size(1) > 1 ? part.narrow(1, 0, sequence.keys) : part;
  };
  if (steps.offset.defined()) own = as_float(own) + own_part(steps.offset);
  if (steps.scale.defined()) own = as_float(own) * own_part(steps.scale);
  if (count == job.heads) return dense_float_copy(own);
  const Tensor heads = at::arange(job.first_head, job.first_head + job.heads, own.options().dtype(at::kLong));
  return as_float(own.index_select(0, heads.floor_divide_(group).sub_(first)));
}

Tensor whole_keys(const Tiling& tiling, const Job& job) {
  const Problem& problem = tiling.problem;
  const Tensor key = for_each_head(tiling, job, problem.key, problem.key_steps);
  return problem.key_tail.defined() ? at::cat({key, for_each_head(tiling, job, problem.key_tail)}, 2) : key;
}

Tensor mask_in(const Problem& problem, const Job& job, const Tile& tile) {
  if (problem.mask_rows == 1 && problem.mask_keys == 1) return scores_in(problem.mask, job, tile);
  const auto entries = [&](int64_t first, int64_t count, int64_t each) {
    return at::arange(first, first + count, problem.mask.options().dtype(at::kLong)).floor_divide_(each);
  };
  return job.heads_in(problem.mask[job.sequence.index])
      .index_select(1, entries(tile.first_row, tile.rows, problem.mask_rows))
      .index_select(2, entries(tile.first_key, tile.keys, problem.mask_keys));
}

Tensor distance_bias_in(const Tensor& table, const Job& job, const Tile& tile) {
  const auto places = [&](int64_t first, int64_t count) {
    return at::arange(first, first + count, table.options().dtype(at::kLong));
  };
  const Tensor rows = places(tile.first_row + job.sequence.keys - job.sequence.queries, tile.rows);
  const Tensor distances = (rows.unsqueeze(1) - places(tile.first_key, tile.keys)).clamp_min_(0);
  return job.heads_in(table[table.size(0) == 1 ? 0 : job.sequence.index])
      .index_select(1, distances.flatten())
      .unflatten(1, distances.sizes());
}

}  // namespace

Tensor scores_in(Tensor tensor, const Job& job, const Tile& tile) {
  if (tensor.dim() == 4) {
    tensor = tensor[tensor.size(0) == 1 ? 0 : job.sequence.index];
    if (tensor.size(0) > 1) tensor = job.heads_in(tensor);
  }
  if (tensor.size(-2) > 1) tensor = tensor.narrow(-2, tile.first_row, tile.rows);
  return tensor.narrow(-1, tile.first_key, tile.keys);
}

Tensor dense_float_copy(const Tensor& tensor) {
  return tensor.new_empty(tensor.sizes(), at::kFloat).copy_(tensor);
}

Tiling::Tiling(const Problem& problem)
    : problem(problem),
      upper(problem.query.new_ones({kTileRows, kTileRows}, at::kBool).triu_()),
      lower(upper.logical_not()) {
  if (problem.sink.defined()) sink = as_float(problem.sink).reshape({-1, 1, 1}) * std::numbers::log2e;
  const int64_t all_heads = problem.query.size(1);
  int64_t earlier_scores = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (problem.block_table.defined()) blocks.push_back(blocks_of(problem, sequence));
    const int64_t scores = std::max<int64_t>(1, tile_rows(sequence) * sequence.keys);
    const int64_t heads =
        std::max<int64_t>(1, (problem.query.is_cpu() ? kTileScores : kGpuTileScores) / scores);
    for (int64_t first = 0; first < all_heads; first += heads) {
      jobs.push_back({sequence, first, std::min(heads, all_heads - first), earlier_scores});
      earlier_scores += jobs.back().heads * sequence.queries * sequence.keys;
    }
  }
  if (problem.keep == 1 || !problem.dropout_mask.defined()) return;
  ANYPU_EXPECT(problem.dropout_mask.numel() * 8 >= earlier_scores, "dropout_mask has ",
               problem.dropout_mask.numel(), " bytes, but there are ", earlier_scores, " scores");
  dropout_mask = problem.dropout_mask.cpu().contiguous();
}

void Tiling::run_jobs(bool in_parallel, c10::function_ref<void(int64_t)> work) const {
  if (in_parallel && problem.query.is_cpu()) return npu::parallel_jobs(std::ssize(jobs), work);
  for (int64_t index = 0; index < std::ssize(jobs); ++index) work(index);
}

Scores::Scores(const Tiling& tiling, int64_t index)
    : job(tiling.jobs[index]),
      query(dense_float_copy(job.queries_in(tiling.problem.query))
                .mul_(tiling.problem.scale * std::numbers::log2e)),
      key(whole_keys(tiling, job)),
      value(for_each_head(tiling, job, tiling.problem.value, tiling.problem.value_steps)),
      tiling_(tiling) {}

std::vector<Tile> Scores::tiles() const {
  const Sequence& sequence = job.sequence;
  std::vector<Tile> tiles;
  for (int64_t row = 0; row < sequence.queries; row += tile_rows(sequence)) {
    const int64_t rows = std::min(tile_rows(sequence), sequence.queries - row);
    const int64_t begin = std::max<int64_t>(0, row + sequence.lowest);
    const int64_t end = std::min(sequence.keys, std::max(row + rows + sequence.highest, sequence.prefix));
    if (begin < end) tiles.push_back({row, rows, begin, end - begin});
  }
  return tiles;
}

Tensor Scores::new_buffer() const {
  return query.new_empty({job.heads * tile_rows(job.sequence) * job.sequence.keys});
}

Tensor Scores::product(const Tile& tile, const Tensor& rows, const Tensor& keys, const Tensor& buffer) const {
  Tensor result = buffer.as_strided({job.heads, tile.rows, tile.keys}, {tile.rows * tile.keys, tile.keys, 1});
  return at::bmm_out(result, tile.rows_in(rows), tile.keys_in(keys).transpose(1, 2));
}

Tensor Scores::of(const Tile& tile, const Tensor& buffer) const {
  const Problem& problem = tiling_.problem;
  Tensor scores = product(tile, query, key, buffer);
  if (problem.bias.defined()) {
    scores.add_(scores_in(problem.bias, job, tile), problem.bias_scale * std::numbers::log2e);
  }
  if (problem.bias_by_distance.defined()) {
    scores.add_(distance_bias_in(problem.bias_by_distance, job, tile),
                problem.bias_scale * std::numbers::log2e);
  }
  if (problem.mask.defined()) scores.masked_fill_(mask_in(problem, job, tile).to(at::kBool), -INFINITY);
  // A band cuts a triangle from each end of the tile.
  const auto hide = [&](const Tensor& triangle, int64_t corner, int64_t not_before) {
    const int64_t begin = std::max({corner, tile.first_key, not_before});
    const int64_t count = std::min(corner + tile.rows, tile.first_key + tile.keys) - begin;
    if (count <= 0) return;
    scores.narrow(2, begin - tile.first_key, count)
        .masked_fill_(triangle.narrow(0, 0, tile.rows).narrow(1, begin - corner, count), -INFINITY);
  };
  hide(tiling_.lower, tile.first_row + job.sequence.lowest, 0);
  hide(tiling_.upper, tile.first_row + job.sequence.highest + 1, job.sequence.prefix);
  return scores;
}

Tensor Scores::dropout(const Tile& tile) const {
  const Problem& problem = tiling_.problem;
  const int64_t keys = job.sequence.keys;
  return dropout_factors(problem.numbers, tiling_.dropout_mask, problem.keep,
                         job.first_score + tile.first_row * keys + tile.first_key,
                         {job.heads, tile.rows, tile.keys}, {job.sequence.queries * keys, keys, 1})
      .to(query.device());
}

}  // namespace anypu::vendor_ops::attention
