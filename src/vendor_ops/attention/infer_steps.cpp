#include "vendor_ops/attention/infer_steps.h"

#include "vendor_ops/cores/codes.h"

namespace anypu::vendor_ops::attention {
namespace {

enum StepsMode : int64_t { kByChannel, kByToken, kByHead, kByHeadAndToken, kBySlot, kByHeadAndSlot };

// The shape in which the core takes a scale or an offset. `cache` has the sequences and the longest of them.
c10::DimVector steps_shape(const char* name, const Tensor& given, int64_t mode, const Extent& cache) {
  const int64_t sequences = cache.batch.expect_int(), heads = cache.heads.expect_int(),
                width = cache.width.expect_int();
  const int64_t tokens = given.dim() == 0 ? 1 : given.size(-1);
  c10::DimVector shape{1, heads, 1, mode == kByChannel ? width : 1};
  if (mode == kByChannel && given.numel() == 1) shape = {1, 1, 1, 1};
  const bool by_token = mode == kByToken || mode == kByHeadAndToken;
  if (by_token)
    shape = {sequences, mode == kByToken ? 1 : heads, std::max(tokens, cache.length.expect_int()), 1};
  ANYPU_EXPECT(given.numel() == c10::multiply_integers(shape), "in mode ", mode,
               " the scale and the offset of ", name,
               " must hold [sequences, heads, tokens, width] = ", c10::IntArrayRef(shape),
               " values, but one has the shape ", given.sizes());
  return shape;
}

// Scales that lie in blocks, as the cache does.
Tensor paged_steps(const char* name, const Tensor& given, int64_t mode, const Infer& a, int64_t heads,
                   bool arrange) {
  ANYPU_EXPECT(a.block_table.defined(), "mode ", mode, " of ", name, " needs a block_table");
  c10::SymDimVector shape{a.key.sym_size(0), a.block_size};
  if (mode == kByHeadAndSlot) shape.insert(shape.begin() + 1, heads);
  ANYPU_EXPECT(given.sym_sizes() == c10::SymIntArrayRef(shape), "in mode ", mode,
               " the scale and the offset of ", name, " must have the shape ", c10::SymIntArrayRef(shape),
               ", but one has ", given.sym_sizes());
  if (!arrange) return given;
  const Tensor blocks = (given.dim() == 2 ? given.unsqueeze(1) : given)
                            .index_select(0, a.block_table.flatten().clamp(0, given.size(0) - 1));
  return blocks.unflatten(0, a.block_table.sizes()).transpose(1, 2).flatten(2).unsqueeze(3);
}

// Without `arrange` it only checks, since a change of shape may copy.
Dequantization checked_steps(const char* name, const Infer& a, const CacheSteps& steps, const Extent& cache,
                             bool arrange) {
  ANYPU_EXPECT(steps.scale.defined() != a.key.is_floating_point(), name,
               " needs a scale if it holds integers, and takes none otherwise");
  ANYPU_EXPECT(steps.scale.defined() || !steps.offset.defined(), "the offset of ", name, " needs a scale");
  const auto arranged = [&](const Tensor& given) {
    if (!given.defined()) return given;
    if (steps.mode >= kBySlot)
      return paged_steps(name, given, steps.mode, a, cache.heads.expect_int(), arrange);
    const c10::DimVector shape = steps_shape(name, given, steps.mode, cache);
    return arrange ? given.reshape(shape) : given;
  };
  return {arranged(steps.scale), arranged(steps.offset)};
}

Tensor one_scale(const Tensor& scale) {
  return scale.element_size() == 8 ? codes::decode(scale.view(at::kLong), *find_dtype("int64")) : scale;
}

}  // namespace

Infer with_nibbles_apart(Infer a, bool copies) {
  if (a.key.scalar_type() != at::kInt) return a;
  for (Tensor* packed : {&a.key, &a.value, &a.prefix.key, &a.prefix.value}) {
    if (!packed->defined() || packed->dim() == 0) continue;
    c10::SymDimVector shape(packed->sym_sizes());
    shape.back() *= 8;
    *packed = copies ? codes::decode(*packed, codes::held_by("key", *packed)).to(at::kChar)
                     : packed->as_strided_symint(shape, c10::SymDimVector(shape.size(), c10::SymInt(0)));
  }
  return a;
}

bool has_int8_queries(const Infer& a) {
  return a.query.scalar_type() == at::kChar && !a.query_scale.defined();
}

void check_query_scale(const Infer& a, const InferShapes& shapes) {
  if (!a.query_scale.defined()) return;
  ANYPU_EXPECT(
      a.query.scalar_type() == at::kChar && a.query_rope.defined() && !a.steps.result_scale.defined(),
      "dequant_scale_query needs an int8 query with a rope part, and a result that is not quantized");
  for (const CacheSteps& steps : {a.key_steps, a.value_steps}) {
    ANYPU_EXPECT(steps.scale.defined() && steps.scale.sym_numel() == 1 && steps.mode == kByChannel &&
                     !steps.offset.defined(),
                 "with dequant_scale_query, key and value each need one scale, and no offset");
  }
  ANYPU_EXPECT(a.query_scale.sym_numel() == shapes.query.batch * shapes.query.length * a.num_heads,
               "dequant_scale_query must have a value for each head of each query, but has the shape ",
               a.query_scale.sym_sizes());
}

// The kernel adds the rope parts' product to that of the codes, and only then applies both scales.
void scale_latent_queries(Problem& problem, const Infer& a, const InferShapes& shapes) {
  const c10::SymDimVector shape =
      shape_in(shapes.layout, {shapes.query.batch, a.num_heads, shapes.query.length, 1});
  problem.query = as_float(problem.query) *
                  by_heads(a.query_scale.reshape_symint(shape), shapes.layout, a.num_heads) *
                  problem.key_steps.scale;
  problem.key_steps = {};
}

void check_product_steps(const Infer& a, const InferShapes& shapes) {
  for (const Tensor& scale : {a.steps.scores, a.steps.weights, a.steps.sums}) {
    ANYPU_EXPECT(scale.defined() ? has_int8_queries(a) && scale.sym_numel() == 1 : !has_int8_queries(a),
                 "an int8 query, and no other, needs one scale after each product and one between them");
  }
  const Tensor &scale = a.steps.result_scale, &offset = a.steps.result_offset;
  ANYPU_EXPECT(
      !scale.defined() || scale.sym_numel() == 1 || scale.sym_numel() == shapes.value_width * a.num_heads,
      "the result's scale must have one value, or one for each channel of each head");
  ANYPU_EXPECT(!offset.defined() || (scale.defined() && offset.sym_sizes() == scale.sym_sizes()),
               "the result's offset needs a scale of the same shape");
}

Tensor quantized_result(const Infer& a, const Tensor& result) {
  const auto by_channel = [&](const Tensor& values) {
    return values.reshape({values.numel() == 1 ? 1 : a.num_heads, 1, -1});
  };
  result.mul_(by_channel(a.steps.result_scale));
  if (a.steps.result_offset.defined()) result.add_(by_channel(a.steps.result_offset));
  return result.round_().clamp_(-128, 127);
}

void add_steps(Problem& problem, const Infer& a, const InferShapes& shapes, bool arrange) {
  if (has_int8_queries(a)) {
    if (!arrange) return;
    // A card rounds the weights to int8 between the products. Here they stay in float32.
    problem.scale *= one_scale(a.steps.scores).item<double>();
    problem.value_steps.scale = (one_scale(a.steps.weights) * one_scale(a.steps.sums)).view({1, 1, 1, 1});
    return;
  }
  int64_t longest = 0;
  for (const Sequence& sequence : problem.sequences) longest = std::max(longest, sequence.keys);
  Extent cache{std::ssize(problem.sequences), shapes.key_heads, longest, shapes.key.width};
  problem.key_steps = checked_steps("key", a, a.key_steps, cache, arrange);
  cache.width = shapes.value_width;
  problem.value_steps = checked_steps("value", a, a.value_steps, cache, arrange);
}

}  // namespace anypu::vendor_ops::attention
