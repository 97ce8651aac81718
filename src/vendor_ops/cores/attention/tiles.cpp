#include "vendor_ops/cores/attention/tiles.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include <ATen/ops/arange.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>

#include "npu/kernels/generator.h"
#include "npu/kernels/parallel.h"
#include "vendor_ops/cores/attention/flash.h"
#include "vendor_ops/cores/attention/problem.h"

namespace anypu::vendor_ops::attention {
namespace {

// Scores are kept in base 2, since exp2 stays fast on the infinities that masks leave.
using std::numbers::ln2;
using std::numbers::log2e;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kTileRows = 128;
// Short sequences share a tile between heads, up to this many scores.
constexpr int64_t kTileScores = 1 << 16;
constexpr int64_t kGpuTileScores = 1 << 25;

// Low tiles skip more of a causal mask, and high ones multiply faster.
int64_t tile_rows(const Sequence& sequence) {
  return std::min(sequence.queries, sequence.keys <= 4 * kTileRows ? kTileRows / 2 : kTileRows);
}

// Some heads of one sequence. Jobs and tiles depend on shapes alone, so both directions drop the same
// entries.
struct Job {
  Tensor heads_in(const Tensor& tensor) const { return tensor.narrow(0, first_head, heads); }
  // Both take [batch, heads, length, width].
  Tensor queries_in(const Tensor& tensor) const {
    return heads_in(tensor[sequence.batch]).narrow(1, sequence.first_query, sequence.queries);
  }
  Tensor all_keys_in(const Tensor& tensor) const {
    return tensor[sequence.batch].narrow(1, sequence.first_key, sequence.keys);
  }

  Sequence sequence;
  int64_t first_head;
  int64_t heads;
};

// Some of a job's queries, and the keys that any of them may see.
struct Tile {
  Tensor rows_in(const Tensor& tensor) const { return tensor.narrow(1, first_row, rows); }
  Tensor keys_in(const Tensor& tensor) const { return tensor.narrow(1, first_key, keys); }

  int64_t first_row, rows;
  int64_t first_key, keys;
};

// The part of a tensor that broadcasts against all scores.
Tensor scores_in(Tensor tensor, const Job& job, const Tile& tile) {
  if (tensor.dim() == 4) {
    tensor = tensor[tensor.size(0) == 1 ? 0 : job.sequence.batch];
    if (tensor.size(0) > 1) tensor = job.heads_in(tensor);
  }
  if (tensor.size(-2) > 1) tensor = tensor.narrow(-2, tile.first_row, tile.rows);
  return tensor.narrow(-1, tile.first_key, tile.keys);
}

Tensor dense_float_copy(const Tensor& tensor) {
  return tensor.new_empty(tensor.sizes(), at::kFloat).copy_(tensor);
}

struct Attention {
  Attention(const Call& call, double scale, RandomDraw draw)
      : call(call),
        shapes(call),
        key_heads(shapes.key_heads.expect_int()),
        scale(scale),
        keep(call.real("keep_prob")),
        draw(draw),
        query(query_heads(call.tensor("query"))),
        key(by_heads(call.tensor("key"), shapes.layout, key_heads)),
        value(by_heads(call.tensor("value"), shapes.layout, key_heads)),
        pse(call.tensor("pse")),
        mask(full_mask(call)),
        sink(call.tensor("sink")),
        upper(query.new_ones({kTileRows, kTileRows}, at::kBool).triu_()),
        lower(upper.logical_not()) {
    if (sink.defined()) sink = as_float(sink).reshape({-1, 1, 1}) * log2e;
    for (const Sequence& sequence : sequences_of(call, shapes)) {
      const int64_t scores = std::max<int64_t>(1, tile_rows(sequence) * sequence.keys);
      const int64_t heads = std::max<int64_t>(1, (query.is_cpu() ? kTileScores : kGpuTileScores) / scores);
      for (int64_t first = 0; first < shapes.heads; first += heads) {
        jobs.push_back({sequence, first, std::min(heads, shapes.heads - first)});
      }
    }
  }

  Tensor query_heads(const Tensor& tensor) const { return by_heads(tensor, shapes.layout, shapes.heads); }
  Tensor statistics(const Tensor& all, const Job& job) const {
    return job.heads_in(statistics_of(call, shapes, all, job.sequence));
  }

  // Packed tokens past the last sequence belong to no job.
  void clear_unused_results() const {
    if (shapes.layout != InputLayout::kTND) return;
    for (const c10::IValue& result : call.results) {
      if (result.isTensor() && result.toTensor().defined()) result.toTensor().zero_();
    }
  }

  void run_jobs(bool in_parallel, c10::function_ref<void(int64_t)> work) const {
    if (in_parallel && query.is_cpu()) return parallel_jobs(std::ssize(jobs), work);
    for (int64_t index = 0; index < std::ssize(jobs); ++index) work(index);
  }

  const Call& call;
  Shapes shapes;
  int64_t key_heads;
  double scale;
  double keep;
  RandomDraw draw;
  Tensor query, key, value, pse, mask, sink;
  // True from the diagonal on, and before it.
  Tensor upper, lower;
  std::vector<Job> jobs;
};

// One job's inputs in float32, and the scores of its tiles.
class Scores {
 public:
  Scores(const Attention& attention, int64_t index)
      : job(attention.jobs[index]),
        query(dense_float_copy(job.queries_in(attention.query)).mul_(attention.scale * log2e)),
        key(for_each_head(attention, attention.key)),
        value(for_each_head(attention, attention.value)),
        attention_(attention),
        index_(index) {}

  std::vector<Tile> tiles() const {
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

  // Room for any tile.
  Tensor new_buffer() const {
    return query.new_empty({job.heads * tile_rows(job.sequence) * job.sequence.keys});
  }

  // rows @ keys^T, in the buffer.
  Tensor product(const Tile& tile, const Tensor& rows, const Tensor& keys, const Tensor& buffer) const {
    Tensor result =
        buffer.as_strided({job.heads, tile.rows, tile.keys}, {tile.rows * tile.keys, tile.keys, 1});
    return at::bmm_out(result, tile.rows_in(rows), tile.keys_in(keys).transpose(1, 2));
  }

  // Hidden keys score minus infinity.
  Tensor of(const Tile& tile, const Tensor& buffer) const {
    Tensor scores = product(tile, query, key, buffer);
    if (attention_.pse.defined()) scores.add_(scores_in(attention_.pse, job, tile), attention_.scale * log2e);
    if (attention_.mask.defined()) {
      scores.masked_fill_(scores_in(attention_.mask, job, tile).to(at::kBool), -kInfinity);
    }
    // A band cuts a triangle from each end of the tile.
    const auto hide = [&](const Tensor& triangle, int64_t corner, int64_t not_before) {
      const int64_t begin = std::max({corner, tile.first_key, not_before});
      const int64_t count = std::min(corner + tile.rows, tile.first_key + tile.keys) - begin;
      if (count <= 0) return;
      scores.narrow(2, begin - tile.first_key, count)
          .masked_fill_(triangle.narrow(0, 0, tile.rows).narrow(1, begin - corner, count), -kInfinity);
    };
    hide(attention_.lower, tile.first_row + job.sequence.lowest, 0);
    hide(attention_.upper, tile.first_row + job.sequence.highest + 1, job.sequence.prefix);
    return scores;
  }

  // What dropout multiplies the tile by.
  Tensor dropout(const Tile& tile) const {
    const uint64_t place = (static_cast<uint64_t>(index_) << 32) + tile.first_row + 1;
    // Spread out, so that no tile shares its numbers with a launch under a neighbouring seed.
    const RandomDraw draw{attention_.draw.seed ^ (place * 0x9e3779b97f4a7c15), attention_.draw.offset};
    return at::empty({job.heads, tile.rows, tile.keys}, at::kFloat)
        .bernoulli_(attention_.keep, host_generator_for(draw))
        .div_(attention_.keep)
        .to(query.device());
  }

  const Job& job;
  // The query carries the scale.
  const Tensor query, key, value;

 private:
  Tensor for_each_head(const Attention& attention, const Tensor& tensor) const {
    const int64_t group = attention.shapes.heads / attention.key_heads;
    const Tensor all = job.all_keys_in(tensor);
    if (group == 1 || job.heads == 1)
      return dense_float_copy(all.narrow(0, job.first_head / group, job.heads));
    const Tensor heads =
        at::arange(job.first_head, job.first_head + job.heads, all.options().dtype(at::kLong));
    return as_float(all.index_select(0, heads.floor_divide_(group)));
  }

  const Attention& attention_;
  int64_t index_;
};

void forward_job(const Attention& attention, int64_t index) {
  const Scores scores(attention, index);
  const Job& job = scores.job;
  const Tensor buffer = scores.new_buffer();
  const Tensor output = buffer.new_zeros({job.heads, job.sequence.queries, scores.value.size(2)});
  const Tensor sum = buffer.new_zeros({job.heads, job.sequence.queries, 1});
  // Finite, so that a row that sees no key gives zeros.
  const Tensor max = sum.new_full(sum.sizes(), std::numeric_limits<float>::lowest());
  if (attention.sink.defined()) max.clamp_min_(job.heads_in(attention.sink));

  for (const Tile& tile : scores.tiles()) {
    const Tensor weights = scores.of(tile, buffer);
    weights.sub_(tile.rows_in(max).clamp_min_(weights.amax(2, /*keepdim=*/true))).exp2_();
    tile.rows_in(sum).copy_(weights.sum(2, /*keepdim=*/true));
    if (attention.keep < 1) weights.mul_(scores.dropout(tile));
    tile.rows_in(output).baddbmm_(weights, tile.keys_in(scores.value));
  }
  if (attention.sink.defined()) sum.add_((job.heads_in(attention.sink) - max).exp2_());

  const Call& call = attention.call;
  job.queries_in(attention.query_heads(call.result(0))).copy_(output.div_(sum.clamp_min(1)));
  attention.statistics(call.result(1), job).copy_(max.mul_(ln2));
  attention.statistics(call.result(2), job).copy_(sum);
}

// What the backward jobs share. The gradients of keys, values and sinks are still apart by query head.
struct Backward {
  Tensor max, sum;
  Tensor dkey, dvalue, dpse, dsink;
};

void backward_job(const Attention& attention, const Backward& shared, int64_t index) {
  const Call& call = attention.call;
  const Scores scores(attention, index);
  const Job& job = scores.job;
  const Tensor dy = dense_float_copy(job.queries_in(attention.query_heads(call.tensor("dy"))));
  const Tensor output = as_float(job.queries_in(attention.query_heads(call.tensor("attention_in"))));
  const Tensor along_output = (dy * output).sum(2, /*keepdim=*/true);
  // The caller's statistics may cover more keys than this call has, as in ring attention.
  const Tensor log_total = attention.statistics(shared.max, job).narrow(2, 0, 1) * log2e +
                           attention.statistics(shared.sum, job).narrow(2, 0, 1).log2();
  log_total.masked_fill_(log_total == -kInfinity, kInfinity);

  const Tensor weight_buffer = scores.new_buffer();
  const Tensor grad_buffer = scores.new_buffer();
  const Tensor dquery = dy.new_zeros(scores.query.sizes());
  const Tensor dkey = dy.new_zeros(scores.key.sizes());
  const Tensor dvalue = dy.new_zeros(scores.value.sizes());
  for (const Tile& tile : scores.tiles()) {
    const Tensor weights = scores.of(tile, weight_buffer).sub_(tile.rows_in(log_total)).exp2_();
    const Tensor grad = scores.product(tile, dy, scores.value, grad_buffer);
    const Tensor kept = attention.keep < 1 ? scores.dropout(tile) : Tensor();
    if (kept.defined()) grad.mul_(kept);
    grad.sub_(tile.rows_in(along_output)).mul_(weights);
    if (kept.defined()) weights.mul_(kept);
    tile.keys_in(dvalue).baddbmm_(weights.transpose(1, 2), tile.rows_in(dy));
    tile.keys_in(dkey).baddbmm_(grad.transpose(1, 2), tile.rows_in(scores.query), 1, ln2);
    tile.rows_in(dquery).baddbmm_(grad, tile.keys_in(scores.key), 1, attention.scale);
    if (shared.dpse.defined()) {
      const Tensor dpse = scores_in(shared.dpse, job, tile);
      dpse.add_(grad.sum_to_size(dpse.sizes()), attention.scale);
    }
  }
  job.queries_in(attention.query_heads(call.result(0))).copy_(dquery);
  job.heads_in(job.all_keys_in(shared.dkey)).copy_(dkey);
  job.heads_in(job.all_keys_in(shared.dvalue)).copy_(dvalue);
  if (shared.dsink.defined()) {
    job.queries_in(shared.dsink).copy_(-(job.heads_in(attention.sink) - log_total).exp2_() * along_output);
  }
}

RandomDraw draw_named_by(const c10::IValue& seed, const c10::IValue& offset) {
  return {static_cast<uint64_t>(seed.toInt()), static_cast<uint64_t>(offset.toInt())};
}

}  // namespace

void compute_forward(const Call& call) {
  if (flash_forward(call)) return;
  const Attention attention(call, call.real("scale"), draw_named_by(call.results[4], call.results[5]));
  attention.clear_unused_results();
  attention.run_jobs(true, [&](int64_t index) { forward_job(attention, index); });
}

void compute_backward(const Call& call) {
  if (flash_backward(call)) return;
  const Attention attention(call, call.real("scale_value"), draw_named_by(call["seed"], call["offset"]));
  attention.clear_unused_results();
  const int64_t heads = attention.shapes.heads;
  const int64_t group = heads / attention.key_heads;
  const auto zeros = [&](const Tensor& like, int64_t width) {
    return like.new_zeros({like.size(0), heads, like.size(2), width}, at::kFloat);
  };
  const Tensor dkey = by_heads(call.result(1), attention.shapes.layout, attention.key_heads);
  const Tensor dvalue = by_heads(call.result(2), attention.shapes.layout, attention.key_heads);
  const Backward shared{
      .max = as_float(call.tensor("softmax_max")).contiguous(),
      .sum = as_float(call.tensor("softmax_sum")).contiguous(),
      .dkey = group == 1 ? dkey : zeros(dkey, dkey.size(3)),
      .dvalue = group == 1 ? dvalue : zeros(dvalue, dvalue.size(3)),
      .dpse = attention.pse.defined() ? dkey.new_zeros(attention.pse.sizes(), at::kFloat) : Tensor(),
      .dsink = attention.sink.defined() ? zeros(attention.query, 1) : Tensor(),
  };
  // Jobs would race for a bias that they share.
  attention.run_jobs(!shared.dpse.defined(), [&](int64_t index) { backward_job(attention, shared, index); });

  if (group > 1) {
    dkey.copy_(shared.dkey.unflatten(1, {attention.key_heads, group}).sum(2));
    dvalue.copy_(shared.dvalue.unflatten(1, {attention.key_heads, group}).sum(2));
  }
  if (shared.dpse.defined()) call.result(3).copy_(shared.dpse);
  if (shared.dsink.defined()) call.result(4).copy_(shared.dsink.sum(c10::IntArrayRef{0, 2, 3}));
}

}  // namespace anypu::vendor_ops::attention
