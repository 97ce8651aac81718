#include "runtime/sanitizer/region.h"

#include <algorithm>

namespace anypu::runtime {

struct Region::Part {
  const Region& region;
  size_t depth;
  int64_t first;

  bool is_run() const { return depth == region.dimensions_.size(); }
  int64_t end() const { return first + region.span_from(depth); }
  int64_t size() const { return region.dimensions_[depth].size; }
  int64_t stride() const { return is_run() ? 0 : region.dimensions_[depth].stride; }
  Part at(int64_t index) const { return {region, depth + 1, first + index * stride()}; }
};

Region::Region(const void* first, size_t item_size, std::span<const int64_t> sizes,
               std::span<const int64_t> strides)
    : first_(static_cast<char*>(const_cast<void*>(first))), run_(static_cast<int64_t>(item_size)) {
  if (std::ranges::count(sizes, 0) > 0) {
    run_ = 0;
    return;
  }
  // Innermost first, so that a contiguous tensor becomes one run without any allocation.
  for (size_t dim = sizes.size(); dim-- > 0;) {
    const Dimension next{sizes[dim], strides[dim] * static_cast<int64_t>(item_size)};
    if (next.size == 1 || next.stride == 0) continue;
    if (next.stride <= run_) {
      run_ += (next.size - 1) * next.stride;
    } else {
      dimensions_.push_back(next);
    }
  }
  std::ranges::sort(dimensions_, std::greater(), &Dimension::stride);
  for (; !dimensions_.empty() && dimensions_.back().stride <= run_; dimensions_.pop_back()) {
    run_ += (dimensions_.back().size - 1) * dimensions_.back().stride;
  }
}

int64_t Region::span_from(size_t depth) const {
  int64_t span = run_;
  for (; depth < dimensions_.size(); ++depth)
    span += (dimensions_[depth].size - 1) * dimensions_[depth].stride;
  return span;
}

bool Region::parts_overlap(const Part& a, const Part& b) {
  if (a.end() <= b.first || b.end() <= a.first) return false;
  if (a.stride() < b.stride()) return parts_overlap(b, a);
  if (a.is_run()) return true;

  // With equal strides only the difference of the two indices matters, which leaves few cases to try.
  const bool in_step = a.stride() == b.stride();
  const Part target = in_step ? b.at(0) : b;
  const int64_t lowest = std::max(in_step ? 1 - b.size() : 0, (target.first - a.at(0).end()) / a.stride());
  const int64_t highest = std::min(a.size() - 1, (target.end() - a.first) / a.stride());
  for (int64_t index = lowest; index <= highest; ++index) {
    if (parts_overlap(a.at(index), target)) return true;
  }
  return false;
}

bool Region::overlaps(const Region& other) const {
  if (empty() || other.empty()) return false;
  return parts_overlap({*this, 0, reinterpret_cast<int64_t>(first_)},
                       {other, 0, reinterpret_cast<int64_t>(other.first_)});
}

bool Region::covers(const Region& other) const {
  return dimensions_.empty() ? begin() <= other.begin() && other.end() <= end() : *this == other;
}

void Region::for_each_run(const std::function<void(char*, size_t)>& visit) const {
  const std::function<void(const Part&)> walk = [&](const Part& part) {
    if (part.is_run()) return visit(first_ + part.first, run_);
    for (int64_t index = 0; index < part.size(); ++index) walk(part.at(index));
  };
  if (!empty()) walk({*this, 0, 0});
}

}  // namespace anypu::runtime
