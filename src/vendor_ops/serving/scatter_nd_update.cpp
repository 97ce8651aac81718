#include "vendor_ops/cores/codes.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/serving/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Graphs pad their batches with -1, and the kernel skips whatever is out of range.
struct UpdatedPlaces {
  UpdatedPlaces(const Tensor& input, const Tensor& indices) {
    const Tensor all = indices.flatten(0, -2).to(at::kLong);
    const Tensor is_valid = (all >= 0).all(1);
    for (int64_t dim = 0; dim < all.size(1); ++dim)
      is_valid.logical_and_(all.select(1, dim) < input.size(dim));
    updates = is_valid.nonzero().squeeze(1);
    for (const Tensor& along_one : all.index_select(0, updates).unbind(1)) places.push_back(along_one);
  }

  // The updates that are made, and for each dimension where they go.
  Tensor updates;
  c10::List<std::optional<Tensor>> places;
};

#define ANYPU_SCATTER_ND_CONTRACT                                                     \
  "input: float|bool|int8|uint8|int16|int32|int64|float8_e4m3fn|float8_e5m2[+whole]," \
  "indices: index[+places, depth], updates: input"

void check_updated_places(const Tensor& input, const Tensor& indices, const Tensor& updates) {
  const int64_t depth = indices.sym_size(-1).guard_int(__FILE__, __LINE__);
  ANYPU_EXPECT(depth >= 1 && depth <= input.dim(), "the last dimension of indices must be from 1 to ",
               input.dim(), ", but is ", depth);
  c10::SymDimVector shape(indices.sym_sizes().slice(0, indices.dim() - 1));
  shape.append(input.sym_sizes().begin() + depth, input.sym_sizes().end());
  expect_shape("updates", updates, {shape});
}

void update_places(const Tensor& target, const Tensor& indices, const Tensor& values) {
  const auto [updates, places] = UpdatedPlaces(target, indices);
  codes::as_plain(target).index_put_(
      places, codes::as_plain(values).flatten(0, indices.dim() - 2).index_select(0, updates));
}

const Define<NpuScatterNdUpdateInPlace> kScatterNdUpdate({
    .contract = ANYPU_SCATTER_ND_CONTRACT,
    .check = [](const auto& a, Sizes&) { check_updated_places(a.input, a.indices, a.updates); },
    .compute = [](const auto& a, Results) { update_places(a.input, a.indices, a.updates); },
    .picks = [](const auto& a,
                const Tensor& whole) { return whole.index(UpdatedPlaces(whole, a.indices).places); },
});

const Define<NpuScatterNdUpdate> kScatterNdUpdateOfCopy({
    .contract = ANYPU_SCATTER_ND_CONTRACT " -> like(input)",
    .check = [](const auto& a, Sizes&) { check_updated_places(a.input, a.indices, a.updates); },
    .compute = [](const auto& a, Results out) { update_places(out[0].copy_(a.input), a.indices, a.updates); },
});

#undef ANYPU_SCATTER_ND_CONTRACT

}  // namespace
}  // namespace anypu::vendor_ops
