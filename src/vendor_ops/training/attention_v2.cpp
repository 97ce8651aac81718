// The second version of attention for training. It is the first with wider heads and other kinds of bias, so
// it rewrites its arguments in the stream's scratch and runs the first's definition.

#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "npu/handles.h"
#include "vendor_ops/cores/attention/layouts.h"
#include "vendor_ops/framework/registry.h"
#include "vendor_ops/training/schemas.h"

namespace anypu::vendor_ops {
namespace {

// The values of `pse_type`. The last two take one slope for each head.
enum BiasType : int64_t { kBiasAfterScale, kBiasBeforeScale, kAlibi, kAlibiOfRoots };

bool has_slopes(const auto& a) { return a.pse_type >= kAlibi; }

// `changes` replaces arguments of the same name.
template <typename Arguments>
Call as_first_version(const Arguments& a, NamedValues changes) {
  constexpr bool kIsForward = std::is_same_v<Arguments, NpuFusionAttentionV2>;
  static const Overload& first =
      find_overload(kIsForward ? "npu::npu_fusion_attention" : "npu::npu_fusion_attention_grad");
  changes.insert(changes.end(), {{"pre_tockens", a.pre_tokens}, {"next_tockens", a.next_tokens}});
  Call call{.overload = &first, .numbers = a.call.numbers};
  for (const c10::Argument& argument : first.schema.arguments()) {
    const auto changed = std::ranges::find(changes, argument.name(), &NamedValues::value_type::first);
    call.arguments.push_back(changed != changes.end() ? changed->second : a.call.argument(argument.name()));
  }
  return call;
}

// It has the shapes of the results, and needs no values.
Call outline_of(const auto& a) {
  return as_first_version(a, has_slopes(a) ? NamedValues{{"pse", c10::IValue()}} : NamedValues());
}

std::string upper_layout(std::string_view given) {
  std::string layout(given);
  for (char& letter : layout) letter = std::toupper(static_cast<unsigned char>(letter));
  return layout;
}

void check_additions(const auto& a, double scale) {
  ANYPU_EXPECT(a.query_rope.defined() == a.key_rope.defined(), "query_rope and key_rope must come together");
  const std::string layout = upper_layout(a.input_layout);
  if (a.query_rope.defined()) {
    ANYPU_EXPECT_SUPPORTED(layout.back() == 'D', "query_rope needs a layout that keeps the heads apart");
    const auto with_rope_width = [&](const Tensor& tensor) {
      c10::SymDimVector shape(tensor.sym_sizes());
      shape.back() = a.query_rope.sym_size(-1);
      return shape;
    };
    attention::expect_shape("query_rope", a.query_rope, with_rope_width(a.query));
    attention::expect_shape("key_rope", a.key_rope, with_rope_width(a.key));
  }
  ANYPU_EXPECT_SUPPORTED(scale != 0 || !a.pse.defined() || a.pse_type == kBiasBeforeScale,
                         "this pse_type needs a scale other than 0");
  if (!has_slopes(a)) return;
  ANYPU_EXPECT_SUPPORTED(layout != "TND", "anypu lacks slopes for packed sequences");
  ANYPU_EXPECT(
      a.pse.defined() && a.pse.scalar_type() == at::kFloat && a.pse.dim() > 0 &&
          a.pse.sym_size(-1) == a.head_num &&
          (a.pse.dim() == 1 || (a.pse.dim() == 2 && a.pse.sym_size(0) == a.query.sym_size(layout.find('B')))),
      "with pse_type ", a.pse_type, ", pse must be float32 slopes as [heads] or [batch, heads]");
  ANYPU_EXPECT(a.query.sym_size(layout.find('S')) == a.key.sym_size(layout.find('S')),
               "slopes need as many queries as keys");
}

// What a slope of 1 adds to each score.
Tensor unit_alibi(const auto& a) {
  const Tensor places = at::arange(a.query.size(upper_layout(a.input_layout).find('S')), a.pse.options());
  const auto start = [](const std::vector<int64_t>& list) { return list.empty() ? 0 : list[0]; };
  const Tensor distance =
      (places - places.unsqueeze(1) + (start(a.kv_start_idx) - start(a.q_start_idx))).abs();
  return -(a.pse_type == kAlibiOfRoots ? distance.sqrt() : distance);
}

Call with_rewritten_values(const auto& a, double scale) {
  NamedValues changes;
  if (a.query_rope.defined()) {
    changes = {{"query", at::cat({a.query, a.query_rope}, -1)}, {"key", at::cat({a.key, a.key_rope}, -1)}};
  }
  if (has_slopes(a)) {
    changes.emplace_back("pse", a.pse.reshape({-1, a.head_num, 1, 1}) / scale * unit_alibi(a));
  } else if (a.pse.defined() && a.pse_type == kBiasAfterScale) {
    changes.emplace_back("pse", as_float(a.pse) / scale);
  }
  return as_first_version(a, std::move(changes));
}

template <typename Arguments>
Facts second_version_facts(const Arguments& a) {
  const Call first = outline_of(a);
  Facts facts = first.overload->definition.facts(first);
  facts.insert(facts.end(), {{"pre_tockens", fact(a.pre_tokens)}, {"next_tockens", fact(a.next_tokens)}});
  return facts;
}

// A 950's kernel makes the mask itself. Without a seed it would drop the same entries in every call, so this
// draws.
bool takes_given_seed(const NpuFusionAttentionV2& a) {
  return npu::chip().series == "950" && (a.seed != 0 || a.offset != 0);
}

#define ANYPU_ATTENTION_V2_CONTRACT "query: float, query_rope: query, key_rope: query, pse_type = 1|0|2|3"

const Define<NpuFusionAttentionV2> kAttentionV2({
    .contract = ANYPU_ATTENTION_V2_CONTRACT,
    .prepare =
        [](const auto& a) {
          const Call first = outline_of(a);
          Outputs outputs = describe(first);
          check_additions(a, a.scale);
          return outputs;
        },
    .facts = second_version_facts,
    .draws =
        [](const auto& a) {
          const Call first = outline_of(a);
          return !takes_given_seed(a) && first.overload->definition.draws(first);
        },
    .compute =
        [](const auto& a, Results out) {
          Call first = with_rewritten_values(a, a.scale);
          if (takes_given_seed(a))
            first.numbers = {static_cast<uint64_t>(a.seed), static_cast<uint64_t>(a.offset)};
          first.overload->definition.compute(first, out);
        },
    .gradient = R"(
        npu_fusion_attention_grad_v2(dy=grad[0], attention_in=result[0], softmax_max=result[1],
                                     softmax_sum=result[2], seed=result[4], offset=result[5], numels=result[6],
                                     scale_value=scale)
        -> query, key, value, pse, query_rope, key_rope, sink)",
});

void compute_attention_grad_v2(const NpuFusionAttentionGradV2& a, Results out) {
  const Call first = with_rewritten_values(a, a.scale_value);
  const auto scratch_for = [&](const char* name, const Tensor& result) {
    const c10::IValue& value = first.argument(name);
    if (!result.defined() || value.toTensor().is_same(a.call.argument(name).toTensor())) return result;
    return value.toTensor().new_empty(value.toTensor().sizes());
  };
  const Tensor query = scratch_for("query", out[0]), key = scratch_for("key", out[1]);
  const Tensor bias = scratch_for("pse", out[3]);
  first.overload->definition.compute(first, {query, key, out[2], bias, out[6]});

  if (a.query_rope.defined()) {
    const int64_t width = a.query.size(-1);
    out[0].copy_(query.narrow(-1, 0, width));
    out[1].copy_(key.narrow(-1, 0, width));
    out[4].copy_(query.slice(-1, width));
    out[5].copy_(key.slice(-1, width));
  }
  if (has_slopes(a)) {
    out[3].copy_((bias * unit_alibi(a)).sum(c10::IntArrayRef{2, 3}).view(a.pse.sizes()) / a.scale_value);
  } else if (bias.defined() && a.pse_type == kBiasAfterScale) {
    out[3].copy_(bias / a.scale_value);
  }
}

const Define<NpuFusionAttentionGradV2> kAttentionGradV2({
    .contract = ANYPU_ATTENTION_V2_CONTRACT,
    .prepare = [](const auto& a) -> Outputs {
      const Outputs first = describe(outline_of(a));
      check_additions(a, a.scale_value);
      return {first[0],
              first[1],
              first[2],
              Output::like(a.pse),
              Output::like(a.query_rope),
              Output::like(a.key_rope),
              first[4]};
    },
    .facts = second_version_facts,
    .compute = compute_attention_grad_v2,
});

}  // namespace
}  // namespace anypu::vendor_ops
