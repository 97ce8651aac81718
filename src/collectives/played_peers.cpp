#include "collectives/played_peers.h"

#include <array>
#include <bit>
#include <cstring>
#include <thread>

#include "base/interrupt.h"
#include "collectives/reduce.h"

namespace anypu::collectives {
namespace {

void copy_what_fits(Block to, Block from, DataType type) {
  const size_t count = std::min(to.count, from.count);
  if (count > 0) std::memmove(to.data, from.data, count * size_of(type));
}

}  // namespace

void PlayedPeers::broadcast(Block data, DataType type, int root) {
  if (running_.size() < 2 || !is_running(root)) return;
  const std::string key = "broadcast/" + std::to_string(broadcasts_++);
  const size_t bytes = data.count * size_of(type);
  if (root == rank_)
    return store_->set(key, bytes == 0 ? "" : std::string(static_cast<char*>(data.data), bytes));

  std::optional<std::string> message;
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  wait_interruptibly([&] {
    message = store_->find(key);
    if (message) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    return work_abandoned() || std::chrono::steady_clock::now() > deadline;
  });
  if (!message) throw GroupError("the root of a broadcast did not come within " + format_seconds(timeout_));
  copy_what_fits(data, {message->data(), message->size() / size_of(type)}, type);
}

void PlayedPeers::all_reduce(Block input, void* output, DataType type, Reduction reduction) const {
  const ReduceKernel kernel = find_reduce_kernel(type, reduction);
  const size_t bytes = input.count * size_of(type);
  if (bytes == 0) return;
  const auto* first = static_cast<const std::byte*>(input.data);
  const std::vector<std::byte> own(first, first + bytes);
  auto* const total = static_cast<std::byte*>(output);
  std::memcpy(total, own.data(), bytes);
  // By doubling, so that the time hardly grows with the ranks.
  for (int bit = static_cast<int>(std::bit_width(static_cast<unsigned>(size_))) - 2; bit >= 0; --bit) {
    kernel(total, std::array<const std::byte*, 2>{total, total}, bytes);
    if ((size_ >> bit & 1) != 0) kernel(total, std::array<const std::byte*, 2>{total, own.data()}, bytes);
  }
}

void PlayedPeers::reduce_scatter(Blocks inputs, Block output, DataType type, Reduction reduction) const {
  if (inputs[rank_].count != output.count)
    throw std::invalid_argument("the output must have the size of this rank's input");
  all_reduce(inputs[rank_], output.data, type, reduction);
}

void PlayedPeers::all_gather(Block input, Blocks outputs, DataType type) {
  for (const Block& output : outputs) copy_what_fits(output, input, type);
}

void PlayedPeers::all_to_all(Blocks inputs, Blocks outputs, DataType type) const {
  all_gather(inputs[rank_], outputs, type);
}

void PlayedPeers::scatter(Blocks inputs, Block output, DataType type) const {
  if (!inputs.empty()) copy_what_fits(output, inputs[rank_], type);
}

}  // namespace anypu::collectives
