#include "vendor_ops/cores/attention/attention.h"

#include <limits>
#include <numbers>

#include <ATen/TensorOperators.h>

#include "vendor_ops/cores/attention/flash.h"
#include "vendor_ops/cores/attention/tiles.h"
#include "vendor_ops/framework/dtypes.h"

namespace anypu::vendor_ops::attention {
namespace {

using std::numbers::ln2;
using std::numbers::log2e;

void forward_job(const Tiling& tiling, const Softmax& softmax, int64_t index) {
  const Scores scores(tiling, index);
  const Job& job = scores.job;
  const Tensor buffer = scores.new_buffer();
  const Tensor output = buffer.new_zeros({job.heads, job.sequence.queries, scores.value.size(2)});
  const Tensor sum = buffer.new_zeros({job.heads, job.sequence.queries, 1});
  // Finite, so that a row that sees no key gives zeros.
  const Tensor max = sum.new_full(sum.sizes(), std::numeric_limits<float>::lowest());
  if (tiling.sink.defined()) max.clamp_min_(job.heads_in(tiling.sink));

  for (const Tile& tile : scores.tiles()) {
    const Tensor weights = scores.of(tile, buffer);
    weights.sub_(tile.rows_in(max).clamp_min_(weights.amax(2, /*keepdim=*/true))).exp2_();
    tile.rows_in(sum).copy_(weights.sum(2, /*keepdim=*/true));
    if (tiling.problem.keep < 1) weights.mul_(scores.dropout(tile));
    tile.rows_in(output).baddbmm_(weights, tile.keys_in(scores.value));
  }
  if (tiling.sink.defined()) sum.add_((job.heads_in(tiling.sink) - max).exp2_());

  job.queries_in(softmax.output).copy_(output.div_(sum.clamp_min(1)));
  job.heads_in(softmax.rows_of(softmax.max, job.sequence)).copy_(max.mul_(ln2));
  job.heads_in(softmax.rows_of(softmax.sum, job.sequence)).copy_(sum);
}

// In `apart`, the gradients of keys, values and sinks have a head for each of the query's.
void backward_job(const Tiling& tiling, const Softmax& softmax, const Tensor& output_grad,
                  const Gradients& apart, int64_t index) {
  const Problem& problem = tiling.problem;
  const Scores scores(tiling, index);
  const Job& job = scores.job;
  const Tensor dy = dense_float_copy(job.queries_in(output_grad));
  const Tensor along_output = (dy * as_float(job.queries_in(softmax.output))).sum(2, /*keepdim=*/true);
  const auto statistic = [&](const Tensor& all) {
    return as_float(job.heads_in(softmax.rows_of(all, job.sequence)).narrow(2, 0, 1));
  };
  const Tensor log_total = statistic(softmax.max) * log2e + statistic(softmax.sum).log2();
  log_total.masked_fill_(log_total == -INFINITY, INFINITY);

  const Tensor weight_buffer = scores.new_buffer();
  const Tensor grad_buffer = scores.new_buffer();
  const Tensor dquery = dy.new_zeros(scores.query.sizes());
  const Tensor dkey = dy.new_zeros(scores.key.sizes());
  const Tensor dvalue = dy.new_zeros(scores.value.sizes());
  for (const Tile& tile : scores.tiles()) {
    const Tensor weights = scores.of(tile, weight_buffer).sub_(tile.rows_in(log_total)).exp2_();
    const Tensor grad = scores.product(tile, dy, scores.value, grad_buffer);
    const Tensor kept = problem.keep < 1 ? scores.dropout(tile) : Tensor();
    if (kept.defined()) grad.mul_(kept);
    grad.sub_(tile.rows_in(along_output)).mul_(weights);
    if (kept.defined()) weights.mul_(kept);
    tile.keys_in(dvalue).baddbmm_(weights.transpose(1, 2), tile.rows_in(dy));
    tile.keys_in(dkey).baddbmm_(grad.transpose(1, 2), tile.rows_in(scores.query), 1, ln2);
    tile.rows_in(dquery).baddbmm_(grad, tile.keys_in(scores.key), 1, problem.scale);
    if (apart.bias.defined()) {
      const Tensor dbias = scores_in(apart.bias, job, tile);
      dbias.add_(grad.sum_to_size(dbias.sizes()), problem.bias_scale);
    }
  }
  job.queries_in(apart.query).copy_(dquery);
  job.keys_in(apart.key).copy_(dkey);
  job.keys_in(apart.value).copy_(dvalue);
  if (apart.sink.defined()) {
    job.queries_in(apart.sink).copy_(-(job.heads_in(tiling.sink) - log_total).exp2_() * along_output);
  }
}

bool covers(const Sequences& sequences, int64_t Sequence::* length, const Tensor& tensor) {
  int64_t total = 0;
  for (const Sequence& sequence : sequences) total += sequence.*length;
  return total == tensor.size(0) * tensor.size(2);
}

}  // namespace

bool covers_queries(const Problem& problem) {
  return covers(problem.sequences, &Sequence::queries, problem.query);
}

bool covers_keys(const Problem& problem) { return covers(problem.sequences, &Sequence::keys, problem.key); }

Tensor tokens_in_blocks(const Tensor& cache, const Tensor& blocks, int64_t length) {
  return cache.index_select(0, blocks).transpose(0, 1).flatten(3).flatten(1, 2).narrow(1, 0, length);
}

Tensor Softmax::rows_of(const Tensor& statistics, const Sequence& sequence) const {
  const Tensor rows = statistics[sequence.batch].narrow(1, sequence.first_query, sequence.queries);
  return sequences_are_head_major ? rows.transpose(0, 1).view(rows.sizes()) : rows;
}

void attend(const Problem& problem, const Softmax& softmax) {
  if (flash_forward(problem, softmax)) return;
  const Tiling tiling(problem);
  if (!covers_queries(problem)) {
    for (const Tensor& result : {softmax.output, softmax.max, softmax.sum}) result.zero_();
  }
  tiling.run_jobs(true, [&](int64_t index) { forward_job(tiling, softmax, index); });
}

void attend_backward(const Problem& problem, const Softmax& softmax, const Tensor& grad,
                     const Gradients& gradients) {
  if (flash_backward(problem, softmax, grad, gradients)) return;
  const Tiling tiling(problem);
  if (!covers_queries(problem) || !covers_keys(problem)) {
    for (const Tensor& result : {gradients.query, gradients.key, gradients.value}) result.zero_();
  }
  const int64_t heads = problem.query.size(1);
  const int64_t key_heads = problem.key.size(1);
  const auto zeros = [&](const Tensor& like, int64_t width) {
    return like.new_zeros({like.size(0), heads, like.size(2), width}, at::kFloat);
  };
  const Gradients apart{
      .query = gradients.query,
      .key = heads == key_heads ? gradients.key : zeros(problem.key, problem.key.size(3)),
      .value = heads == key_heads ? gradients.value : zeros(problem.value, problem.value.size(3)),
      .bias = gradients.bias.defined() ? grad.new_zeros(problem.bias.sizes(), at::kFloat) : Tensor(),
      .sink = gradients.sink.defined() ? zeros(problem.query, 1) : Tensor(),
  };
  // Jobs would race for a bias that they share.
  tiling.run_jobs(!apart.bias.defined(),
                  [&](int64_t index) { backward_job(tiling, softmax, grad, apart, index); });

  if (heads != key_heads) {
    gradients.key.copy_(apart.key.unflatten(1, {key_heads, heads / key_heads}).sum(2));
    gradients.value.copy_(apart.value.unflatten(1, {key_heads, heads / key_heads}).sum(2));
  }
  if (apart.bias.defined()) gradients.bias.copy_(apart.bias);
  if (apart.sink.defined()) gradients.sink.copy_(apart.sink.sum(c10::IntArrayRef{0, 2, 3}));
}

}  // namespace anypu::vendor_ops::attention
