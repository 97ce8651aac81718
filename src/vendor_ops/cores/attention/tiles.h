#pragma once

#include <c10/util/FunctionRef.h>

#include "vendor_ops/cores/attention/attention.h"

// Cuts a problem into jobs, and each job's scores into tiles.
namespace anypu::vendor_ops::attention {

// Some heads of one sequence.
struct Job {
  Tensor heads_in(const Tensor& tensor) const { return tensor.narrow(0, first_head, heads); }
  // Both take [batch, heads, length, width].
  Tensor queries_in(const Tensor& tensor) const {
    return heads_in(tensor[sequence.batch]).narrow(1, sequence.first_query, sequence.queries);
  }
  Tensor keys_in(const Tensor& tensor) const {
    return heads_in(tensor[sequence.batch]).narrow(1, sequence.first_key, sequence.keys);
  }

  Sequence sequence;
  int64_t first_head;
  int64_t heads;
  // The place of its first score among those of all sequences.
  int64_t first_score;
};

// Some of a job's queries, and the keys that any of them may see.
struct Tile {
  Tensor rows_in(const Tensor& tensor) const { return tensor.narrow(1, first_row, rows); }
  Tensor keys_in(const Tensor& tensor) const { return tensor.narrow(1, first_key, keys); }

  int64_t first_row, rows;
  int64_t first_key, keys;
};

// The part of a bias or mask that broadcasts against the tile.
Tensor scores_in(Tensor tensor, const Job& job, const Tile& tile);

Tensor dense_float_copy(const Tensor& tensor);

// What the jobs of one problem share. Scores are kept in base 2, since exp2 stays fast on the infinities that
// masks leave.
struct Tiling {
  // Throws a Refusal if the table names a block that the cache lacks.
  explicit Tiling(const Problem& problem);

  void run_jobs(bool in_parallel, c10::function_ref<void(int64_t)> work) const;

  const Problem& problem;
  Tensor sink;
  // On the CPU.
  Tensor dropout_mask;
  // True from the diagonal on, and before it.
  Tensor upper, lower;
  // With a cache, the blocks of each sequence.
  std::vector<Tensor> blocks;
  std::vector<Job> jobs;
};

// One job's inputs in float32, and the scores of its tiles.
class Scores {
 public:
  Scores(const Tiling& tiling, int64_t index);

  std::vector<Tile> tiles() const;
  // Room for any tile.
  Tensor new_buffer() const;
  // rows @ keys^T, in the buffer.
  Tensor product(const Tile& tile, const Tensor& rows, const Tensor& keys, const Tensor& buffer) const;
  // Hidden keys score minus infinity.
  Tensor of(const Tile& tile, const Tensor& buffer) const;
  // What dropout multiplies the tile by.
  Tensor dropout(const Tile& tile) const;

  const Job& job;
  // The query carries the scale.
  const Tensor query, key, value;

 private:
  const Tiling& tiling_;
};

}  // namespace anypu::vendor_ops::attention
