#include <random>

#include <gmock/gmock.h>

#include "ranks.h"

namespace anypu::collectives::testing {
namespace {

using Floats = std::vector<float>;
constexpr DataType kFloat = DataType::kFloat32;
constexpr size_t kCounts[] = {0, 1, 8, 9, 63, 256, 257, 1000, 3001};

// Sums of these depend on the order of the additions.
Floats data_of(int from, int to, size_t count) {
  std::minstd_rand random(1 + from * 131 + to * 17 + count);
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-100, 100)(random);
  return values;
}

Floats sum_in_rank_order(int size, int to, size_t count) {
  Floats total = data_of(0, to, count);
  for (int from = 1; from < size; ++from) {
    std::ranges::transform(total, data_of(from, to, count), total.begin(), std::plus());
  }
  return total;
}

size_t uneven(size_t count, int from, int to) { return count * ((from * 2 + to) % 4) / 2; }

class Operations : public ::testing::TestWithParam<Job> {
 protected:
  void for_all_counts(const std::function<void(Communicator&, int rank, size_t count)>& body) {
    EXPECT_THAT(GetParam().run([&](Communicator& communicator, int rank) {
      for (const size_t count : kCounts) body(communicator, rank, count);
    }),
                ::testing::Each(""));
  }

  std::vector<Floats> per_rank(const std::function<Floats(int)>& make) const {
    std::vector<Floats> lists(size_);
    for (int peer = 0; peer < size_; ++peer) lists[peer] = make(peer);
    return lists;
  }

  const int size_ = GetParam().size;
};

TEST_P(Operations, AllReduceAddsInRankOrder) {
  for_all_counts([&](Communicator& communicator, int rank, size_t count) {
    Floats input = data_of(rank, 0, count), output(count);
    communicator.all_reduce(block_of(input), output.data(), kFloat, Reduction::kSum);
    EXPECT_EQ(input, data_of(rank, 0, count));
    EXPECT_EQ(output, sum_in_rank_order(size_, 0, count));
    communicator.all_reduce(block_of(input), input.data(), kFloat, Reduction::kSum);
    EXPECT_EQ(input, output);
  });
}

TEST_P(Operations, ReduceWritesOnlyTheRoot) {
  for_all_counts([&](Communicator& communicator, int rank, size_t count) {
    const int root = static_cast<int>(count % size_);
    Floats data = data_of(rank, 0, count);
    communicator.reduce(block_of(data), data.data(), kFloat, Reduction::kSum, root);
    EXPECT_EQ(data, rank == root ? sum_in_rank_order(size_, 0, count) : data_of(rank, 0, count));
  });
}

TEST_P(Operations, Broadcast) {
  for_all_counts([&](Communicator& communicator, int rank, size_t count) {
    const int root = static_cast<int>(count % size_);
    Floats data = data_of(rank, 0, count);
    communicator.broadcast(block_of(data), kFloat, root);
    EXPECT_EQ(data, data_of(root, 0, count));
  });
}

TEST_P(Operations, UnevenAllGather) {
  for_all_counts([&](Communicator& communicator, int rank, size_t count) {
    const auto part = [&](int from) { return data_of(from, 0, uneven(count, 1, from)); };
    Floats input = part(rank);
    auto outputs = per_rank([&](int from) { return Floats(part(from).size()); });
    communicator.all_gather(block_of(input), blocks_of(outputs), kFloat);
    EXPECT_EQ(outputs, per_rank(part));
  });
}

TEST_P(Operations, UnevenReduceScatter) {
  for_all_counts([&](Communicator& communicator, int rank, size_t count) {
    auto inputs = per_rank([&](int to) { return data_of(rank, to, uneven(count, 1, to)); });
    communicator.reduce_scatter(blocks_of(inputs), block_of(inputs[rank]), kFloat, Reduction::kSum);
    EXPECT_EQ(inputs[rank], sum_in_rank_order(size_, rank, uneven(count, 1, rank)));
  });
}

TEST_P(Operations, UnevenAllToAll) {
  for_all_counts([&](Communicator& communicator, int rank, size_t count) {
    const auto part = [&](int from, int to) { return data_of(from, to, uneven(count, from, to)); };
    auto inputs = per_rank([&](int to) { return part(rank, to); });
    auto outputs = per_rank([&](int from) { return Floats(part(from, rank).size()); });
    communicator.all_to_all(blocks_of(inputs), blocks_of(outputs), kFloat);
    EXPECT_EQ(outputs, per_rank([&](int from) { return part(from, rank); }));
  });
}

TEST_P(Operations, ScatterThenGather) {
  for_all_counts([&](Communicator& communicator, int rank, size_t count) {
    const int root = static_cast<int>(count % size_);
    auto parts = per_rank([&](int to) { return data_of(rank, to, count); });
    auto gathered = per_rank([&](int) { return Floats(count); });
    Floats mine(count);
    communicator.scatter(blocks_of(parts), block_of(mine), kFloat, root);
    EXPECT_EQ(mine, data_of(root, rank, count));
    communicator.gather(block_of(mine), blocks_of(gathered), kFloat, root);
    EXPECT_EQ(gathered == parts, rank == root || count == 0);
  });
}

TEST_P(Operations, MessagesMatchByTagAndMoveWithoutAWaiter) {
  for_all_counts([&](Communicator& communicator, int rank, size_t count) {
    const int next = (rank + 1) % size_, previous = (rank + size_ - 1) % size_;
    Mailbox& mailbox = communicator.mailbox();
    Floats first = data_of(rank, 1, count), second = data_of(rank, 2, count), got1(count), got2(count);
    mailbox.send(std::make_shared<Transfer>(block_of(first), kFloat, next, 1));
    const auto send = std::make_shared<Transfer>(block_of(second), kFloat, next, 2);
    mailbox.send(send);
    const auto late = std::make_shared<Transfer>(block_of(got2), kFloat, Transfer::kAnySource, 2);
    mailbox.receive(late);
    while (!late->is_done()) std::this_thread::yield();
    EXPECT_EQ(late->peer(), previous);
    const auto early = std::make_shared<Transfer>(block_of(got1), kFloat, previous, 1);
    mailbox.receive(early);
    mailbox.wait(*early, GetParam().timeout);
    mailbox.wait(*send, GetParam().timeout);
    EXPECT_EQ(got1, data_of(previous, 1, count));
    EXPECT_EQ(got2, data_of(previous, 2, count));
  });
}

INSTANTIATE_TEST_SUITE_P(, Operations,
                         ::testing::Values(Job{1}, Job{2}, Job{3}, Job{4}, Job{7}, Job{3, 1, 256 << 10},
                                           Job{2, 2}, Job{5, 2}, Job{4, 3, 256 << 10}),
                         [](const auto& info) {
                           return std::to_string(info.param.size) + "_ranks_" +
                                  std::to_string(info.param.hosts) + "_hosts_" +
                                  std::to_string(info.param.buffer_bytes) + "_bytes";
                         });

}  // namespace
}  // namespace anypu::collectives::testing
