#include "vendor_ops/afd/addresses.h"

#include <algorithm>
#include <map>
#include <mutex>

#include <ATen/ops/from_blob.h>
#include <c10/util/safe_numerics.h>

#include "npu/findings/source_line.h"
#include "npu/kernels/executor.h"
#include "runtime/runtime.h"
#include "vendor_ops/framework/call.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::afd {
namespace {

struct LiveAreas {
  // The block that holds all of it, or none.
  Area around(Area wanted) const {
    const auto found = std::ranges::find_if(blocks, [&](const Area& block) {
      return wanted.address >= block.address && wanted.bytes <= block.bytes &&
             wanted.address - block.address <= block.bytes - wanted.bytes;
    });
    return found == blocks.end() ? Area() : *found;
  }

  int device = 0;
  std::vector<Area> blocks;
};

runtime::CachingAllocator& window_allocator(int device) {
  return runtime::Runtime::get().device(device).allocator();
}

LiveAreas live_areas_of(int device) {
  TORCH_CHECK(npu::executor().abilities.memory_is_on_host,
              "With --on cuda, anypu cannot follow the raw addresses of a schedule context. Use --on cpu.",
              error_line(ErrorModule::kPta, ErrorCode::kNotSupported));
  LiveAreas live{device};
  for (const auto& segment : window_allocator(device).snapshot().segments) {
    for (const auto& block : segment.blocks) {
      if (std::string_view(block.state) == "active_allocated")
        live.blocks.push_back({reinterpret_cast<uintptr_t>(block.address), block.requested});
    }
  }
  return live;
}

// By the address of a context, as of its latest call.
struct AdmittedContexts {
  std::mutex mutex;
  std::map<const void*, LiveAreas> live;
};

AdmittedContexts& admitted_contexts() {
  static auto& all = *new AdmittedContexts();
  return all;
}

bool is_reachable_from(const Context& context, Area area) {
  const std::lock_guard lock(admitted_contexts().mutex);
  const LiveAreas& at_call = admitted_contexts().live.at(&context);
  if (at_call.around(area).address == 0) return live_areas_of(at_call.device).around(area).address != 0;
  // A graph's replay comes long after its call.
  return window_allocator(at_call.device).owns(reinterpret_cast<const void*>(area.address), area.bytes);
}

uint64_t bytes_for(c10::IntArrayRef shape, at::ScalarType dtype) {
  uint64_t count = 0;
  const bool overflows = c10::safe_multiplies_u64(shape, &count) ||
                         c10::mul_overflows(count, uint64_t{c10::elementSize(dtype)}, &count);
  return overflows ? UINT64_MAX : count;
}

Context& context_in(const Tensor& alias) {
  ANYPU_EXPECT_VALUE(alias.numel() >= kContextBytes, "a context has ", kContextBytes,
                     " bytes, but this one has ", alias.numel());
  return *static_cast<Context*>(alias.data_ptr());
}

void leave_out(const void* block) {
  if (runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer()) sanitizer->freed(block, {});
}

}  // namespace

void admit_context(const Tensor& context) {
  ANYPU_EXPECT(context.sym_numel() > 0 && context.is_contiguous(),
               "the context must be contiguous and not empty");
  if (is_abstract(context) || !context.is_privateuseone()) return;
  ANYPU_EXPECT_SUPPORTED(reinterpret_cast<uintptr_t>(context.const_data_ptr()) % alignof(Context) == 0,
                         "the context must start at a multiple of ", alignof(Context), " bytes");
  LiveAreas live = live_areas_of(context.device().index());
  const std::lock_guard lock(admitted_contexts().mutex);
  admitted_contexts().live[context.const_data_ptr()] = std::move(live);
}

ContextMemory::ContextMemory(const Tensor& alias) : context(context_in(alias)) {}

Tensor ContextMemory::view(const char* name, Area area, c10::IntArrayRef shape, at::ScalarType dtype) const {
  area.bytes = bytes_for(shape, dtype);
  ANYPU_EXPECT_OR(kPointer, area.address % c10::elementSize(dtype) == 0 && is_reachable_from(context, area),
                  "the context's ", name, " is ", reinterpret_cast<const void*>(area.address),
                  ", where no live tensor of this device has the ", area.bytes,
                  " bytes that it needs. Keep the tensor whose data_ptr() you passed");
  return at::from_blob(reinterpret_cast<void*>(area.address), shape, dtype);
}

Tensor ContextMemory::sized_view(const char* name, Area area, c10::IntArrayRef shape) const {
  ANYPU_EXPECT_VALUE(area.bytes >= bytes_for(shape, at::kInt), "the context's ", name, "_size is ",
                     area.bytes, ", but must be at least ", bytes_for(shape, at::kInt));
  return view(name, area, shape);
}

void hide_from_sanitizer(const Tensor& tensor) { leave_out(tensor.storage().data()); }

void* claim_window(int device, Area area) {
  const Area block = live_areas_of(device).around(area);
  if (block.address == 0) return nullptr;
  void* const start = reinterpret_cast<void*>(area.address);
  if (runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer())
    sanitizer->host_uses("ScheduleContextHolder.init", npu::current_source_line().text,
                         {{start, area.bytes}, true});
  leave_out(reinterpret_cast<const void*>(block.address));
  return start;
}

}  // namespace anypu::vendor_ops::afd
