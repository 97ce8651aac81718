#include "npu/compiled/kernel_memory.h"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>

#include "runtime/runtime.h"

namespace anypu::npu {
namespace {

class TouchedRuns final : public runtime::Selection {
 public:
  explicit TouchedRuns(std::vector<Run> runs) : touched_(std::move(runs)) {}

 private:
  bool compute(std::vector<Run>& runs) override {
    runs = touched_;
    return true;
  }

  const std::vector<Run> touched_;
};

// A size that the compiler knows makes each copy one instruction.
template <typename Copy>
void for_active_lanes(const KernelMemory::Lanes& lanes, Copy copy) {
  const auto each = [&](auto size) {
    for (size_t lane = 0; lane < lanes.addresses.size(); ++lane) {
      if (lanes.mask == nullptr || lanes.mask[lane])
        copy(reinterpret_cast<char*>(lanes.addresses[lane]), lane * size, size);
    }
  };
  if (lanes.item_size == 2) return each(std::integral_constant<size_t, 2>());
  if (lanes.item_size == 4) return each(std::integral_constant<size_t, 4>());
  each(lanes.item_size);
}

}  // namespace

void KernelMemory::load(const Lanes& lanes, char* values) {
  admit(lanes, false);
  for_active_lanes(lanes,
                   [&](char* memory, size_t at, auto size) { std::memcpy(values + at, memory, size); });
}

void KernelMemory::store(const Lanes& lanes, const char* values) {
  admit(lanes, true);
  for_active_lanes(lanes,
                   [&](char* memory, size_t at, auto size) { std::memcpy(memory, values + at, size); });
}

void KernelMemory::admit(const Lanes& lanes, bool writes) {
  const bool is_from_number = lanes.argument == kFromNumber;
  Extent extent = is_from_number ? Extent() : reach_.arguments.at(lanes.argument).storage;
  bool is_active = false;
  for (size_t lane = 0; lane < lanes.addresses.size(); ++lane) {
    if (lanes.mask != nullptr && !lanes.mask[lane]) continue;
    const uintptr_t address = lanes.addresses[lane];
    if (!extent.holds(address, lanes.item_size)) [[unlikely]] {
      if (is_from_number) extent = extent_around(address, lanes.item_size);
      if (!extent.holds(address, lanes.item_size)) refuse(lanes, lane, writes);
    }
    is_active = true;
    if (records_) record({extent.begin, writes, address, address + lanes.item_size});
  }
  followed_numbers_ |= is_from_number;
  if (is_from_number || !writes || !is_active) return;
  written_.resize(reach_.arguments.size());
  written_[lanes.argument] = true;
}

Extent KernelMemory::extent_around(uintptr_t address, size_t bytes) const {
  const auto after = std::ranges::upper_bound(reach_.live_blocks, address, {}, &Extent::begin);
  if (after != reach_.live_blocks.begin() && std::prev(after)->holds(address, bytes))
    return *std::prev(after);
  for (const Reach::Argument& argument : reach_.arguments) {
    if (argument.storage.holds(address, bytes)) return argument.storage;
  }
  runtime::Runtime& process = runtime::Runtime::get();
  const auto* const first = reinterpret_cast<const char*>(address);
  for (int device = 0; device < runtime::Runtime::device_count(); ++device) {
    if (device == reach_.device && reach_.knows_live_blocks) continue;
    if (const auto page = process.device(device).allocator().page_at(first)) {
      const auto start = reinterpret_cast<uintptr_t>(page->start);
      return {start, start + page->size};
    }
  }
  const void* const pinned = process.pinned_allocator().block_of(first);
  if (pinned == nullptr || process.pinned_allocator().block_of(first + bytes - 1) != pinned) return {};
  return {reinterpret_cast<uintptr_t>(pinned), address + bytes};
}

void KernelMemory::refuse(const Lanes& lanes, size_t lane, bool writes) const {
  const uintptr_t address = lanes.addresses[lane];
  std::ostringstream text;
  text << (writes ? "a store" : "a load") << " is out of range: ";
  if (lanes.argument == kFromNumber) {
    text << "no live tensor lies at 0x" << std::hex << address;
  } else {
    const Reach::Argument& argument = reach_.arguments[lanes.argument];
    const auto index = [&](uintptr_t at) {
      return static_cast<int64_t>(at - argument.first) / static_cast<int64_t>(lanes.item_size);
    };
    text << "it reaches " << argument.name << '[' << index(address) << "], and that tensor's storage ";
    if (argument.storage.begin == argument.storage.end) {
      text << "is empty";
    } else {
      text << "spans [" << index(argument.storage.begin) << ':' << index(argument.storage.end) << ']';
    }
  }
  throw std::out_of_range(text.str());
}

void KernelMemory::record(const Touched& touched) {
  if (!touched_.empty()) {
    Touched& last = touched_.back();
    if (last.end == touched.begin && last.block == touched.block && last.writes == touched.writes) {
      last.end = touched.end;
      return;
    }
  }
  touched_.push_back(touched);
  if (touched_.size() > 2 * merged_size_ + 4096) merge_records();
}

void KernelMemory::merge_records() {
  std::ranges::sort(touched_);
  std::vector<Touched> merged;
  for (const Touched& each : touched_) {
    const bool continues = !merged.empty() && merged.back().block == each.block &&
                           merged.back().writes == each.writes && merged.back().end >= each.begin;
    if (!continues) merged.push_back(each);
    merged.back().end = std::max(merged.back().end, each.end);
  }
  touched_ = std::move(merged);
  merged_size_ = touched_.size();
}

std::vector<runtime::Use> KernelMemory::uses() {
  merge_records();
  std::vector<runtime::Use> uses;
  for (auto next = touched_.begin(); next != touched_.end();) {
    const Touched& first = *next;
    std::vector<runtime::Selection::Run> runs;
    for (; next != touched_.end() && next->block == first.block && next->writes == first.writes; ++next)
      runs.push_back({reinterpret_cast<char*>(next->begin), reinterpret_cast<char*>(next->end)});
    uses.push_back({runtime::Region(runs.front().begin, runs.back().end - runs.front().begin), first.writes});
    if (runs.size() == 1) continue;
    uses.back().selection = std::make_shared<TouchedRuns>(std::move(runs));
    uses.back().selection->find();
  }
  return uses;
}

}  // namespace anypu::npu
