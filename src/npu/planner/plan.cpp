#include "npu/planner/plan.h"

#include <bit>
#include <mutex>

#include <c10/util/flat_hash_map.h>

#include "npu/launch/launch.h"

namespace anypu::npu {
namespace {

Plan::Output describe_output(const OperatorInfo& info, const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(), info.name,
      " returns a sparse, quantized or nested tensor, which npu does not have");
  Plan::Output output{TensorLayout::of(tensor)};
  const c10::Storage& storage = tensor.storage();
  // A kernel that returns a view of its input does not get to size our output by that input.
  const bool borrowed = storage.data() != nullptr && storage.data_ptr().get_context() == nullptr;
  output.storage_bytes = borrowed ? output.layout.span_bytes() : storage.nbytes();
  output.storage_offset = borrowed ? 0 : tensor.storage_offset();
  return output;
}

class PlanCache {
 public:
  std::shared_ptr<const Plan> find(const Signature& signature) {
    const uint64_t key = hash(signature);
    const std::lock_guard lock(mutex_);
    if (const Entry* entry = lookup(recent_, key, signature)) return entry->plan;
    const Entry* entry = lookup(older_, key, signature);
    if (entry == nullptr) return nullptr;
    auto plan = entry->plan;
    older_.erase(key);
    insert(key, signature, plan);
    return plan;
  }

  void keep(const Signature& signature, std::shared_ptr<const Plan> plan) {
    const uint64_t key = hash(signature);
    const std::lock_guard lock(mutex_);
    insert(key, signature, std::move(plan));
  }

 private:
  struct Entry {
    std::vector<int64_t> signature;
    std::shared_ptr<const Plan> plan;
  };
  using Table = ska::flat_hash_map<uint64_t, Entry>;

  // A plan's size follows its signature's. This is some 10,000 ordinary plans, or 10 MB, a generation.
  static constexpr size_t kWordsPerGeneration = 1U << 18;

  static uint64_t hash(const Signature& signature) {
    uint64_t mixed = 0;
    for (const int64_t word : signature) mixed = std::rotl((mixed ^ word) * 0x9e3779b97f4a7c15, 29);
    return mixed;
  }

  static const Entry* lookup(const Table& table, uint64_t key, const Signature& signature) {
    const auto found = table.find(key);
    return found != table.end() && std::ranges::equal(found->second.signature, signature) ? &found->second
                                                                                          : nullptr;
  }

  void insert(uint64_t key, const Signature& signature, std::shared_ptr<const Plan> plan) {
    if (recent_words_ > kWordsPerGeneration) {
      older_ = std::exchange(recent_, {});
      recent_words_ = 0;
    }
    Entry& entry = recent_[key];
    recent_words_ += signature.size() - entry.signature.size();
    entry = {{signature.begin(), signature.end()}, std::move(plan)};
    dispatch_counters().cached_plans = static_cast<int64_t>(recent_.size() + older_.size());
  }

  std::mutex mutex_;
  Table recent_;
  Table older_;
  size_t recent_words_ = 0;
};

PlanCache& plan_cache = *new PlanCache();

}  // namespace

Plan::Plan(const Invocation& invocation) : info(invocation.info), verdict(info, invocation.arguments) {
  slots.reserve(invocation.operands.size());
  for (const Operand& operand : invocation.operands)
    slots.push_back({operand, TensorLayout::of(*operand.tensor)});
}

void Plan::note_changes(c10::ArrayRef<at::Tensor> operands) {
  for (size_t i = 0; i < slots.size(); ++i) {
    Slot& slot = slots[i];
    const at::Tensor& after = operands[i];
    if (!slot.written) continue;
    slot.flips_conj = after.is_conj() != slot.layout.conj;
    slot.resized =
        slot.flips_conj || after.sizes() != slot.layout.sizes || after.strides() != slot.layout.strides;
    // A kernel may look at the size that its own state had, as an observer does to start its statistics.
    runs_on_caller |= after.sizes() != slot.layout.sizes && !info.schema.arguments()[slot.argument].is_out();
    if (slot.resized) slot.layout = TensorLayout::of(after);
  }
}

void Plan::add_results(c10::ArrayRef<c10::IValue> values) {
  using Kind = Result::Kind;
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::IValue& value = values[i];
    const int next = static_cast<int>(outputs.size());
    if (info.returned_argument[i] >= 0) {
      results.push_back({Kind::kArgument, info.returned_argument[i]});
    } else if (value.isTensor() && value.toTensor().defined()) {
      results.push_back({Kind::kTensor, next, 1});
    } else if (value.isTensorList()) {
      results.push_back({Kind::kTensorList, next, static_cast<int>(value.toListRef().size())});
    } else {
      results.push_back({.kind = Kind::kValue, .value = value});
    }
    outputs.resize(next + results.back().count);
  }
  const auto tensors = outputs_among(values);
  for (size_t i = 0; i < tensors.size(); ++i) outputs[i] = describe_output(info, tensors[i]);
  ordinals = std::vector<std::atomic<int>>(outputs.size());
  tiny = is_tiny();
}

c10::SmallVector<at::Tensor, 4> Plan::outputs_among(c10::ArrayRef<c10::IValue> values) const {
  c10::SmallVector<at::Tensor, 4> tensors;
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].kind == Result::Kind::kTensor) tensors.push_back(values[i].toTensor());
    if (results[i].kind != Result::Kind::kTensorList) continue;
    for (const c10::IValue& element : values[i].toListRef()) tensors.push_back(element.toTensor());
  }
  return tensors;
}

bool Plan::is_tiny() const {
  int64_t elements = 0;
  for (const Slot& slot : slots) elements += slot.layout.numel();
  for (const Output& output : outputs) elements += output.layout.numel();
  return npu::is_tiny(std::ssize(slots) + std::ssize(outputs), elements);
}

std::shared_ptr<const Plan> find_plan(const Signature& signature) { return plan_cache.find(signature); }

void keep_plan(const Signature& signature, std::shared_ptr<const Plan> plan) {
  plan_cache.keep(signature, std::move(plan));
}

DispatchCounters& dispatch_counters() {
  static DispatchCounters counters;
  return counters;
}

}  // namespace anypu::npu
