#pragma once

#include "collectives/group.h"

namespace anypu::collectives {

// The stream of bytes from one rank to another. The first only writes, the second only reads.
class Ring {
 public:
  Ring(Group& group, int from, int to);

  size_t readable() const { return state_.written.load() - state_.read.load(); }
  size_t writable() const { return capacity_ - readable(); }

  // Both move what they can at once, and return how much that was.
  size_t write(std::span<const std::byte> data);
  size_t read(std::span<std::byte> data);

 private:
  // Where `position` lies, and as many of `wanted` bytes as should be moved there in one piece.
  std::span<std::byte> piece(uint64_t position, size_t wanted) const;
  void notify(int peer, Counter& counter, std::span<const std::byte> written);

  Group& group_;
  int from_;
  int to_;
  RingState& state_;
  size_t capacity_;
};

}  // namespace anypu::collectives
