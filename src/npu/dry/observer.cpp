#include "npu/dry/observer.h"

#include <cmath>
#include <set>

#include "npu/dry/footprint.h"
#include "npu/launch/observer.h"

namespace anypu::npu {
namespace {

// Routers choose experts with these. The first kind returns several choices along its dimension.
const std::set<std::string_view> kRankings{"aten::topk",
                                           "aten::sort",
                                           "aten::multinomial",
                                           "npu::npu_moe_gating_top_k",
                                           "npu::npu_moe_gating_top_k_softmax",
                                           "npu::npu_moe_gating_top_k_softmax_v2",
                                           "_C_ascend::moe_gating_top_k"};
const std::set<std::string_view> kSingleChoices{"aten::argmax", "aten::argmin", "aten::max", "aten::min"};

// `all`, and the two comparisons of which PyTorch composes `isfinite`.
bool is_true_of_healthy_values(std::string_view name, c10::ArrayRef<c10::IValue> arguments) {
  if (name == "aten::eq")
    return arguments[1].isTensor() && arguments[1].toTensor().is_same(arguments[0].toTensor());
  if (name == "aten::ne") return arguments[1].isDouble() && std::isinf(arguments[1].toDouble());
  return name == "aten::all";
}

// Made-up values may be no valid arguments, which is no fault of the program's.
bool runs_despite_doubt(c10::function_ref<void()> run) {
  try {
    run();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void run_or_drop(Work& work, RandomDraw numbers, const Footprint& footprint, const Guess& guess,
                 bool may_run) {
  const Certainty certainty = may_run ? footprint.certainty() : Certainty::kUnknown;
  if (certainty == Certainty::kKnown) {
    work.execute(numbers);
    return footprint.note_computed(certainty);
  }
  // Asked first, since the work may overwrite its operands.
  const bool spreads =
      guess.kind == Guess::Kind::kSpread && footprint.certainty_of_floats() != Certainty::kKnown;
  const bool is_worthwhile = may_run && (certainty == Certainty::kEven || !footprint.writes_only_bulk());
  const bool has_run = is_worthwhile && runs_despite_doubt([&] { work.execute(numbers); });
  has_run ? footprint.note_computed(certainty) : footprint.make_up_results();
  if (!has_run && guess.write_indices) runs_despite_doubt([&] { footprint.derive_indices(guess); });
  // A program's checks of made-up values must pass. What follows from even choices is fit to be checked.
  const bool passes = guess.kind == Guess::Kind::kTrue && (!has_run || certainty == Certainty::kUnknown);
  if (spreads || passes) footprint.apply(guess);
}

class DryObserver final : public LaunchObserver {
 public:
  std::unique_ptr<Work> observe(const runtime::Stream& /*stream*/, const Launch& launch,
                                std::unique_ptr<Work> work) override {
    runtime::Ledger::of_process().count_launch();
    const LaunchKind kind = launch.kind;
    if (launch.minds_values || kind == LaunchKind::kReplay || kind == LaunchKind::kWait ||
        kind == LaunchKind::kSignal)
      return work;
    const bool returns_value =
        kind == LaunchKind::kHostRead && std::ranges::none_of(launch.accesses, &Access::writes);
    Footprint footprint(launch.name, launch.accesses, returns_value);
    // An operator that communicates must run on all ranks or on none.
    const bool may_run = footprint.holds_values() && kind != LaunchKind::kCollective;
    return wrap_work(std::move(work), [footprint = std::move(footprint), guess = launch.guess, may_run](
                                          Work& inner, RandomDraw numbers) {
      run_or_drop(inner, numbers, footprint, guess, may_run);
    });
  }
};

}  // namespace

void observe_dry_launches() {
  static auto& observer = *new DryObserver();
  observer.add();
  observer.set_active(true);
}

Guess guess_for(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  if (is_true_of_healthy_values(schema.name(), arguments)) return {Guess::Kind::kTrue};
  const bool ranks = kRankings.contains(schema.name());
  if (!ranks && !kSingleChoices.contains(schema.name())) return {};
  const at::Tensor& scores = arguments[0].toTensor();
  if (scores.dim() == 0 || scores.numel() == 0) return {};
  const std::optional<int> place = schema.argumentIndexWithName("dim");
  const int64_t dim = place && arguments[*place].isInt() ? arguments[*place].toInt() : -1;
  return {Guess::Kind::kSpread, scores.size(dim), ranks ? std::optional(dim) : std::nullopt};
}

}  // namespace anypu::npu
