// Prepares a decoder's inputs for its next step, on the device.

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/serving/schemas.h"

namespace anypu::vendor_ops {
namespace {

using AdvanceStep = NpuAdvanceStepFlashattn;

Tensor table_columns(const AdvanceStep& a, const Tensor& positions) {
  expect_within("the next position", positions, 0, a.block_tables.size(1) * a.block_size);
  return positions.div(a.block_size, "floor");
}

// The kernel and its manual agree on a slot that is not vLLM's: they take the block from the table's first
// row, and add the row's offset to it.
void advance_by_one(const AdvanceStep& a) {
  const Tensor positions = a.seq_lens.narrow(0, 0, a.num_queries).clone();
  const Tensor blocks = a.block_tables[0].index_select(0, table_columns(a, positions)) +
                        at::arange(a.num_queries, positions.options()) * a.block_tables.size(1);
  const auto padded = [&](const Tensor& values, int64_t filler) {
    return at::constant_pad_nd(values, {0, a.num_seqs - a.num_queries}, filler);
  };
  a.input_tokens.copy_(padded(a.sampled_token_ids.flatten(), 0));
  a.input_positions.copy_(padded(positions, 0));
  a.slot_mapping.copy_(padded(blocks * a.block_size + positions % a.block_size, -1));
  a.seq_lens.narrow(0, 0, a.num_queries).add_(1);
}

// A row of sampled tokens ends at its first -1.
void advance_past_drafts(const AdvanceStep& a) {
  const auto by_request = [&](const Tensor& values) { return values.unflatten(0, {a.num_seqs, -1}); };
  const Tensor positions = by_request(a.input_positions) + a.accepted_num.unsqueeze(1) + 1;
  by_request(a.slot_mapping)
      .copy_(a.block_tables.gather(1, table_columns(a, positions)) * a.block_size + positions % a.block_size);
  by_request(a.input_positions).copy_(positions);
  by_request(a.seq_lens).copy_(positions + 1);
  const Tensor last =
      (a.sampled_token_ids >= 0).cumprod(1).sum(1, /*keepdim=*/true).sub_(1).remainder_(positions.size(1));
  by_request(a.input_tokens).narrow(1, 0, 1).copy_(a.sampled_token_ids.gather(1, last));
  by_request(a.input_tokens).slice(1, 1).copy_(a.spec_token);
}

const Define<AdvanceStep> kAdvanceStep({
    .contract =
        R"(sampled_token_ids: int64[num_queries, each], input_tokens: int64[num_seqs*each], input_positions: like(input_tokens),
                   seq_lens: like(input_tokens), slot_mapping: like(input_tokens), block_tables: int64[num_seqs, blocks],
                   spec_token: int64[num_seqs, drafts], accepted_num: int64[num_seqs])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.num_queries > 0 && a.block_size > 0, "num_queries and block_size must be positive");
          ANYPU_EXPECT(a.spec_token.defined() == a.accepted_num.defined(),
                       "spec_token and accepted_num must come together");
          ANYPU_EXPECT(a.spec_token.defined()
                           ? a.num_seqs == a.num_queries && sizes["each"] == sizes["drafts"] + 1
                           : a.num_seqs >= a.num_queries && sizes["each"] == 1,
                       "each query needs one more sampled token than it has drafts, and with drafts every "
                       "sequence is a query");
        },
    .compute = [](const auto& a,
                  Results) { a.spec_token.defined() ? advance_past_drafts(a) : advance_by_one(a); },
});

}  // namespace
}  // namespace anypu::vendor_ops
