#include "npu/dry/host_tensors.h"

#include <sys/mman.h>

#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/alloc_cpu.h>

#include "npu/dry/footprint.h"
#include "npu/dry/observer.h"
#include "npu/findings/source_line.h"
#include "npu/kernels/lending.h"
#include "npu/kernels/operator_info.h"

namespace anypu::npu {
namespace {

// malloc's large pieces count against the machine's limit, so that a process with a large model cannot fork.
class UncommittedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
    const size_t total = bytes + kHeader;
    void* start = is_mapped(total) ? map(total) : c10::alloc_cpu(total);
    *static_cast<size_t*>(start) = total;
    void* data = static_cast<char*>(start) + kHeader;
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  // It holds the size, and keeps PyTorch's alignment.
  static constexpr size_t kHeader = 64;

  static bool is_mapped(size_t total) { return total > runtime::kMostValueBytes + kHeader; }

  static void* map(size_t total) {
    void* start =
        mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, start != MAP_FAILED,
                     "This process has no addresses left for a CPU tensor of ", total,
                     " bytes. Build the model under `with torch.device(\"meta\")`.");
    madvise(start, total, MADV_NOHUGEPAGE);
    return start;
  }

  static void release(void* data) {
    if (data == nullptr) return;
    void* start = static_cast<char*>(data) - kHeader;
    const size_t total = *static_cast<size_t*>(start);
    is_mapped(total) ? void(munmap(start, total)) : c10::free_cpu(start);
  }
};

bool is_left_untouched(const at::Tensor& tensor) {
  const bool is_data = at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
  return !is_data && tensor.numel() * tensor.itemsize() > runtime::kMostValueBytes;
}

// With `replaces`, puts what the function returns in each tensor's place.
template <typename Function>
void visit_tensors(c10::IValue& value, bool replaces, const Function& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    at::Tensor other = function(value.toTensor());
    if (replaces) value = std::move(other);
  } else if (value.isList()) {
    if (replaces) value = value.toList().copy();
    for (size_t i = 0; i < value.toListRef().size(); ++i) {
      c10::IValue element = value.toListRef()[i];
      visit_tensors(element, replaces, function);
      if (replaces) value.toList().set(i, std::move(element));
    }
  }
}

at::Tensor twin_on(c10::DeviceType device, const at::Tensor& tensor) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), at::device(device).dtype(tensor.dtype()));
}

bool would_touch_untouched(std::span<c10::IValue> arguments) {
  bool is_plain = true, found = false;
  for (c10::IValue& value : arguments) {
    visit_tensors(value, /*replaces=*/false, [&](const at::Tensor& tensor) {
      is_plain &= tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
                  !tensor.is_quantized() && !tensor.key_set().has(c10::DispatchKey::Python);
      found |= is_plain && is_left_untouched(tensor);
      return at::Tensor();
    });
  }
  return is_plain && found;
}

// The Meta kernel of `index` cannot count what a mask selects.
c10::IValue with_places_for_masks(const c10::IValue& indices) {
  c10::List<std::optional<at::Tensor>> places;
  for (const c10::IValue& index : indices.toListRef()) {
    const std::optional<at::Tensor> tensor = index.toOptional<at::Tensor>();
    if (!tensor || !tensor->defined() || tensor->scalar_type() != at::kBool) {
      places.push_back(tensor);
      continue;
    }
    const at::Tensor selected = at::empty_strided({tensor->count_nonzero().item<int64_t>()}, {0}, at::kLong);
    for (int64_t dim = 0; dim < tensor->dim(); ++dim) places.push_back(selected);
  }
  return places;
}

// Empty if the shapes depend on values, or the call is wrong. The kernel then runs, on pages that read as
// zeros, or raises the error that programs know.
std::optional<torch::jit::Stack> results_on_meta(const c10::OperatorHandle& op,
                                                 std::span<c10::IValue> arguments) {
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  if (op.schema().name() == "aten::index") stack[1] = with_places_for_masks(stack[1]);
  for (c10::IValue& value : stack) {
    if (value.isGenerator()) value = c10::IValue();
    visit_tensors(value, /*replaces=*/true, [](const at::Tensor& tensor) {
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : twin_on(at::kMeta, tensor);
    });
  }
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return stack;
}

}  // namespace

void leave_host_tensors_untouched() { lend_in_front_of(new UncommittedAllocator()); }

bool skip_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span arguments = std::span(stack).last(schema.arguments().size());
  if (KernelScope::is_entered() || !would_touch_untouched(arguments)) return false;
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && schema.name() != "aten::copy_") return false;
  if (op.hasTag(at::Tag::dynamic_output_shape) && schema.name() != "aten::index") return false;
  if (op.hasTag(at::Tag::data_dependent_output)) return false;

  const char* const line = current_source_line().text;
  const KernelScope scope(/*inference=*/c10::InferenceMode::is_enabled());
  const OperatorInfo& info = operator_info(op);
  // An initializer or an optimizer has nothing to describe, and its Meta kernel is in Python or missing.
  const bool updates_self =
      schema.name().ends_with('_') && (schema.returns().empty() || info.returned_argument == std::vector{0});
  auto results = updates_self ? torch::jit::Stack(schema.returns().size()) : results_on_meta(op, arguments);
  if (!results) return false;
  const bool is_true =
      guess_for(schema, torch::jit::last(stack, arguments.size())).kind == Guess::Kind::kTrue;
  for (size_t i = 0; i < results->size(); ++i) {
    c10::IValue& result = (*results)[i];
    const int given = info.returned_argument[i];
    if (given >= 0 && !updates_self) arguments[given].toTensor().resize_(result.toTensor().sizes());
    if (given >= 0) result = arguments[given];
    visit_tensors(result, /*replaces=*/true, [&](const at::Tensor& tensor) {
      at::Tensor made = given >= 0 ? tensor : twin_on(at::kCPU, tensor);
      if (!is_true && (made.nbytes() > runtime::kMostValueBytes || updates_self)) return made;
      runtime::Ledger::of_process().note_unknown_read(info.name.c_str(), line);
      return made.fill_(is_true ? true : made_up_value(made.scalar_type()));
    });
  }
  torch::jit::drop(stack, arguments.size());
  stack.insert(stack.end(), results->begin(), results->end());
  return true;
}

}  // namespace anypu::npu
