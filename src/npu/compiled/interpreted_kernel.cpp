#include "npu/compiled/interpreted_kernel.h"

#include <algorithm>
#include <string_view>

#include "npu/device/pinned_memory.h"
#include "npu/findings/calls.h"
#include "npu/findings/source_line.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"
#include "npu/launch/launch.h"
#include "npu/launch/recording.h"

namespace anypu::npu {
namespace {

// Either no byte, or bytes that nobody can tell.
class BlankSelection final : public runtime::Selection {
 public:
  static std::shared_ptr<runtime::Selection> make(bool is_known) {
    auto selection = std::make_shared<BlankSelection>();
    selection->is_known_ = is_known;
    selection->find();
    return selection;
  }

 private:
  bool compute(std::vector<Run>& /*runs*/) override { return is_known_; }

  bool is_known_ = false;
};

std::vector<Extent> live_blocks_of(int device) {
  std::vector<Extent> blocks;
  const runtime::CachingAllocator& allocator = runtime::Runtime::get().device(device).allocator();
  for (const auto& segment : allocator.snapshot().segments) {
    if (allocator.bytes_asleep() > 0 && allocator.is_asleep(segment.address)) continue;
    for (const auto& block : segment.blocks) {
      const auto begin = reinterpret_cast<uintptr_t>(block.address);
      if (std::string_view(block.state) == "active_allocated")
        blocks.push_back({begin, begin + block.requested});
    }
  }
  return blocks;
}

void hold_pinned_memory(const Reach& reach, const InterpretedKernel::Tensors& tensors,
                        const runtime::Stream& stream) {
  runtime::PinnedAllocator& pinned = runtime::Runtime::get().pinned_allocator();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].second.is_cpu()) continue;
    const auto* const address = reinterpret_cast<const void*>(reach.arguments[i].storage.begin);
    pinned.record_transfer(address, stream);
    if (const Recording* recording = Recording::of(stream)) pinned.keep_for(address, recording->lifetime());
  }
}

}  // namespace

InterpretedKernel::InterpretedKernel(const std::string& name)
    : name_(intern("triton::" + name)),
      follows_numbers_(std::make_shared<std::atomic<FollowsNumbers>>(FollowsNumbers::kUnknown)) {}

Reach InterpretedKernel::reach_of(const Tensors& tensors, const runtime::Stream& stream) const {
  Reach reach{.device = stream.device()};
  for (const auto& [argument, tensor] : tensors) {
    const c10::Storage& storage = tensor.storage();
    const bool is_reachable = tensor.is_privateuseone() || storage.nbytes() == 0 ||
                              (tensor.is_cpu() && lies_in_pinned_memory(tensor));
    TORCH_CHECK_VALUE(is_reachable, name_, ": Pointer argument '", argument,
                      "' cannot be accessed from Triton (cpu tensor?). It is on ", tensor.device());
    const auto begin = reinterpret_cast<uintptr_t>(storage.data());
    reach.arguments.push_back({intern(argument),
                               {begin, begin + storage.nbytes()},
                               begin + tensor.storage_offset() * tensor.itemsize()});
  }
  // A replay may follow addresses of blocks that do not exist yet.
  reach.knows_live_blocks = stream.capture() == nullptr && (*follows_numbers_ != FollowsNumbers::kNo ||
                                                            runtime::Runtime::settings().sanitize);
  if (reach.knows_live_blocks) reach.live_blocks = live_blocks_of(stream.device());
  return reach;
}

void InterpretedKernel::launch(const Tensors& tensors, Programs programs, bool is_tiny) {
  TORCH_CHECK_NOT_IMPLEMENTED(executor().abilities.memory_is_on_host, name_,
                              " is interpreted on the CPU, which cannot reach a GPU's memory");
  const runtime::Stream& stream = runtime::current_stream(runtime::current_device());
  const auto reach = std::make_shared<const Reach>(reach_of(tensors, stream));
  const bool is_sanitized = runtime::Runtime::settings().sanitize;
  count_vendor_operator(name_);
  const bool has_pinned =
      std::ranges::any_of(tensors, [](const auto& named) { return named.second.is_cpu(); });
  if (is_sanitized && stream.capture() == nullptr && !has_pinned &&
      !runtime::Runtime::sanitizer()->is_held_up(stream))
    return run_for_sanitizer(tensors, *reach, programs, stream);

  const auto unknown_bytes = is_sanitized ? BlankSelection::make(false) : nullptr;
  Accesses accesses;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const char* const argument = reach->arguments[i].name;
    const bool may_write =
        !is_sanitized || tensors[i].second.is_cpu() || std::ranges::count(latest_written_, argument) > 0;
    accesses.push_back(Access::of(tensors[i].second, may_write, argument));
    if (is_sanitized) accesses.back().selection = &unknown_bytes;
  }
  FunctionWork work([reach, programs = std::move(programs), follows = follows_numbers_] {
    const KernelScope scope;
    KernelMemory memory(*reach, /*records=*/false);
    programs(memory);
    FollowsNumbers unknown = FollowsNumbers::kUnknown;
    follows->compare_exchange_strong(unknown, FollowsNumbers::kNo);
    if (memory.followed_numbers()) *follows = FollowsNumbers::kYes;
  });
  npu::launch(stream, {.name = name_,
                       .kind = LaunchKind::kCallback,
                       .accesses = accesses,
                       .work = std::move(work),
                       .tiny = is_tiny,
                       .is_counted = false});
  hold_pinned_memory(*reach, tensors, stream);
}

void InterpretedKernel::run_for_sanitizer(const Tensors& tensors, const Reach& reach,
                                          const Programs& programs, const runtime::Stream& stream) {
  // Blank memory is poisoned at its first use, which must come before the run. These uses select no byte,
  // and are one byte longer than their storage so that no other use covers them.
  const auto no_bytes = BlankSelection::make(true);
  Accesses first_uses;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Extent storage = reach.arguments[i].storage;
    if (storage.begin == storage.end) continue;
    first_uses.push_back(Access::bytes(reinterpret_cast<const void*>(storage.begin),
                                       storage.end - storage.begin + 1, Access::Mode::kRead));
    first_uses.back().selection = &no_bytes;
  }
  KernelMemory memory(reach, /*records=*/true);
  FunctionWork work([&] {
    const KernelScope scope;
    programs(memory);
  });
  npu::launch(stream, {.name = name_,
                       .kind = LaunchKind::kCallback,
                       .accesses = first_uses,
                       .work = std::move(work),
                       .timing = Timing::kAfterDraining,
                       .is_counted = false});

  latest_written_.clear();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (memory.wrote(i)) latest_written_.push_back(reach.arguments[i].name);
  }
  const std::vector<runtime::Use> uses = memory.uses();
  runtime::Sanitizer& sanitizer = *runtime::Runtime::sanitizer();
  for (const runtime::Use& use : uses) sanitizer.keep_contents(use.region.begin());
  sanitizer.launching({.operation = name_, .site = current_source_line().text, .stream = &stream}, uses);
  // A device's synchronization passes over a stream that has never had a task.
  stream.queue().submit(runtime::make_task([] {}));
  // Where launches block, the program may count on the kernel having finished.
  if (launches_block(stream)) stream.synchronize();
}

}  // namespace anypu::npu
