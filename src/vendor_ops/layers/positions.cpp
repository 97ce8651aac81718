// The rotary operators of inference.

#include <algorithm>
#include <numeric>

#include "npu/findings/findings.h"
#include "vendor_ops/cores/attention/rotation.h"
#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

// A row holds the cosines of a position's pairs, and then their sines.
Tensor angles_at(const Tensor& table, const Tensor& positions) {
  const Tensor wrong = positions.masked_select((positions < 0) | (positions >= table.size(0)));
  ANYPU_EXPECT_VALUE(wrong.numel() == 0, "positions holds ", wrong[0].item<int64_t>(),
                     ", but cos_sin_cache has ", table.size(0), " rows");
  return table.index_select(0, positions.flatten()).unflatten(1, {2, table.size(1) / 2});
}

// Turns the start of each head by angles of [tokens, 2, pairs].
void turn_heads(const Tensor& tokens, const Tensor& angles, int64_t head_size, bool interleaved) {
  const Tensor heads = tokens.unflatten(-1, {tokens.size(-1) / head_size, head_size});
  Tensor tables = interleaved ? angles.repeat_interleave(2, 2) : angles.repeat({1, 1, 2});
  while (tables.dim() <= heads.dim()) tables = tables.unsqueeze(2);
  const Tensor turned = heads.narrow(-1, 0, tables.size(-1));
  turned.copy_(attention::rotated(turned, tables.select(1, 0), tables.select(1, 1), interleaved));
}

bool has_sections(const NpuMrope& a) {
  return std::ranges::any_of(a.mrope_section, [](int64_t section) { return section != 0; });
}

void check_mrope(const NpuMrope& a, Sizes& sizes) {
  ANYPU_EXPECT(sizes["pairs"] > 0 && sizes["pairs"] * 2 <= a.head_size, "the rows of cos_sin_cache, ",
               a.cos_sin_cache.sym_sizes(), ", must fit a head of ", a.head_size);
  const int64_t count = std::ssize(a.mrope_section);
  ANYPU_EXPECT(
      has_sections(a) ? a.positions.dim() == 2 && a.positions.sym_size(0) == count : a.positions.dim() == 1,
      "positions must be [tokens], or [sections, tokens] with an mrope_section, but is ",
      a.positions.sym_sizes());
  if (!has_sections(a)) return;
  ANYPU_EXPECT((count == 3 || (count == 4 && a.cache_mode != "interleave")) &&
                   std::ranges::min(a.mrope_section) >= 0 &&
                   sizes["pairs"] == std::reduce(a.mrope_section.begin(), a.mrope_section.end()),
               "mrope_section must divide the ", sizes["pairs"],
               " pairs in 3, or in 4 unless they interleave, but is ", c10::IntArrayRef(a.mrope_section));
}

// Each pair takes its position from the row of its section.
Tensor mrope_angles(const NpuMrope& a) {
  if (!has_sections(a)) return angles_at(a.cos_sin_cache, a.positions);
  Tensor angles = angles_at(a.cos_sin_cache, a.positions[0]);
  for (int64_t row = 1, first = a.mrope_section[0]; row < a.positions.size(0);
       first += a.mrope_section[row++]) {
    const int64_t count = a.mrope_section[row];
    const auto own = [&](const Tensor& all) {
      return a.cache_mode == "interleave" ? all.slice(2, row, 3 * count, 3) : all.narrow(2, first, count);
    };
    own(angles).copy_(own(angles_at(a.cos_sin_cache, a.positions[row])));
  }
  return angles;
}

const Define<NpuMrope> kMrope({
    .contract = R"(query: float[tokens, heads*head_size], key: query[tokens, key_heads*head_size],
                   positions: index[*sections, tokens], cos_sin_cache: query[rows, 2*pairs],
                   rotary_mode = 'half'|'interleave'|None, cache_mode = 'default'|'interleave'|None
                   -> like(query), like(key))",
    .check = check_mrope,
    .compute =
        [](const auto& a, Results out) {
          const Tensor angles = mrope_angles(a);
          turn_heads(out[0].copy_(a.query), angles, a.head_size, a.rotary_mode == "interleave");
          turn_heads(out[1].copy_(a.key), angles, a.head_size, a.rotary_mode == "interleave");
        },
});

// Another table of the same shape may hold the same values, which the call cannot know.
void note_second_table(const Tensor& table) {
  if (!table.is_privateuseone() || is_abstract(table)) return;
  static const void* const first = table.const_data_ptr();
  static const int64_t first_width = table.size(1);
  if (table.const_data_ptr() == first && table.size(1) == first_width) return;
  npu::note_finding(
      {.rule = table.size(1) == first_width ? runtime::Rule::kUnconfirmedLimit : runtime::Rule::kOtherResult,
       .operation = "atb::_npu_rotary_embedding",
       .card_does = "It keeps the first `cos_sin_cache` of the process, and ignores any other.",
       .evidence = "Ascend/op-plugin op_plugin/ops/atb/RopeAtb.cpp",
       .instead = "Use npu_mrope."});
}

const Define<AtbPrivateNpuRotaryEmbedding> kRotaryEmbedding({
    .contract = R"(positions: index[+tokens], query: float16|bfloat16[count, *groups, heads*head_size],
                   cos_sin_cache: query|float32[rows, head_size],
                   key: query[count, *key_groups, key_heads*head_size])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.head_size > 0 && a.head_size % 2 == 0,
                       "head_size must be positive and even, but is ", a.head_size);
          ANYPU_EXPECT(sizes["tokens"] == sizes["count"], "there are ", sizes["tokens"], " positions for ",
                       sizes["count"], " tokens");
          note_second_table(a.cos_sin_cache);
        },
    .compute =
        [](const auto& a, Results) {
          const Tensor angles = angles_at(a.cos_sin_cache, a.positions);
          for (const Tensor& tokens : {a.query, a.key})
            turn_heads(tokens, angles, a.head_size, !a.is_neox_style);
        },
});

void apply_rotation(const NpuApplyRotaryPosEmb& a, Results /*out*/) {
  // 'quarter' turns each half by itself.
  const auto parts = [&](const Tensor& x) {
    const int64_t count = a.rotary_mode == "quarter" ? 2 : 1, width = a.cos.size(-1);
    return x.narrow(-1, 0, width).unflatten(-1, {count, width / count});
  };
  for (const Tensor& x : {parts(a.query), parts(a.key)}) {
    x.copy_(attention::rotated(x, parts(a.cos), parts(a.sin), a.rotary_mode == "interleave"));
  }
}

const Define<NpuApplyRotaryPosEmb> kApplyRotary({
    .contract = R"(rotary_mode = 'half'|'interleave'|'quarter'
        when layout = 'TND', query: float[batch, heads, width], key: query[batch, key_heads, width],
          cos: query[tables, 1, 2*pairs], sin: like(cos)
        when layout = 'BNSD', query: float[batch, heads, length, width], key: query[batch, key_heads, length, width],
          cos: query[tables, 1, length, 2*pairs], sin: like(cos)
        when layout = 'SBND', query: float[length, batch, heads, width], key: query[length, batch, key_heads, width],
          cos: query[length, tables, 1, 2*pairs], sin: like(cos)
        otherwise, query: float[batch, length, heads, width], key: query[batch, length, key_heads, width],
          cos: query[tables, length, 1, 2*pairs], sin: like(cos))",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT((sizes["tables"] == 1 || sizes["tables"] == sizes["batch"]) &&
                           sizes["pairs"] * 2 <= sizes["width"] &&
                           (a.rotary_mode != "quarter" || sizes["pairs"] % 2 == 0),
                       "cos of shape ", a.cos.sym_sizes(), " does not fit query of shape ",
                       a.query.sym_sizes());
        },
    .compute = apply_rotation,
});

const Define<NpuInterleaveRope> kInterleaveRope({
    .contract =
        R"(x: float16|bfloat16[batch, heads, length, 2*pairs], cos: x[batch, 1, steps, 2*pairs], sin: like(cos)
                   -> like(x))",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.x.sym_numel() > 0, "x cannot be empty");
          ANYPU_EXPECT(sizes["steps"] == 1 || sizes["steps"] == sizes["length"], "cos must have 1 or ",
                       sizes["length"], " positions, but has the shape ", a.cos.sym_sizes());
        },
    .reference = [](const auto& a) -> Tensors { return {attention::rotated_apart(a.x, a.cos, a.sin)}; },
});

}  // namespace
}  // namespace anypu::vendor_ops
