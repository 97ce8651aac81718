#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace anypu::runtime {

// The exact bytes of a strided tensor: runs of adjacent bytes, repeated along some dimensions.
class Region {
 public:
  // Strides count items, and none is negative.
  Region(const void* first, size_t item_size, std::span<const int64_t> sizes = {},
         std::span<const int64_t> strides = {});

  char* begin() const { return first_; }
  char* end() const { return first_ + span_from(0); }
  bool empty() const { return run_ == 0; }

  // Whether they share a byte. Two columns of one matrix do not.
  bool overlaps(const Region& other) const;
  // True only if every byte of the other is one of these. It may miss that for two regions with gaps.
  bool covers(const Region& other) const;
  void for_each_run(const std::function<void(char* first, size_t bytes)>& visit) const;

  bool operator==(const Region&) const = default;

 private:
  struct Dimension {
    int64_t size;
    int64_t stride;
    bool operator==(const Dimension&) const = default;
  };
  // The part that starts at an address and has the dimensions from `depth` on.
  struct Part;

  int64_t span_from(size_t depth) const;
  static bool parts_overlap(const Part& a, const Part& b);

  char* first_;
  int64_t run_;
  // By falling stride, in bytes.
  std::vector<Dimension> dimensions_;
};

}  // namespace anypu::runtime
