#include <ctime>
#include <latch>

#include <gmock/gmock.h>

#include "ranks.h"

namespace anypu::collectives::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// The parameter is the number of hosts.
class Faults : public ::testing::TestWithParam<int> {
 protected:
  const Job job_{.size = 3, .hosts = GetParam()};
};

TEST_P(Faults, EveryRankNamesEveryDifference) {
  const auto errors = job_.run([](Communicator& communicator, int rank) {
    std::vector<int32_t> data(rank == 1 ? 5000 : 4);
    communicator.barrier();
    communicator.reduce(block_of(data), data.data(), rank == 2 ? DataType::kInt32 : DataType::kFloat32,
                        rank == 0 ? Reduction::kMax : Reduction::kSum, rank / 2);
  });
  EXPECT_THAT(errors, Each("ranks disagree in collective #2 (reduce). "
                           "The dtype is float32 on ranks 0 and 1; int32 on rank 2. "
                           "The size is 4 elements on ranks 0 and 2; 5000 elements on rank 1. "
                           "The reduction is MAX on rank 0; SUM on ranks 1 and 2. "
                           "The root is rank 0 on ranks 0 and 1; rank 1 on rank 2"));
}

TEST_P(Faults, TheGroupStaysFailed) {
  const auto errors = job_.run([](Communicator& communicator, int rank) {
    EXPECT_THROW(rank == 1 ? communicator.barrier() : communicator.broadcast({}, DataType::kInt8, 0),
                 GroupError);
    communicator.barrier();
  });
  EXPECT_THAT(errors, Each(HasSubstr("#1. The operation is broadcast on ranks 0 and 2; barrier on rank 1")));
}

TEST_P(Faults, ABystanderLearnsOfUnequalSplits) {
  const auto errors = job_.run([](Communicator& communicator, int rank) {
    std::vector<std::vector<float>> inputs(3, std::vector<float>(2)), outputs = inputs;
    if (rank == 1) inputs[2].resize(3);
    communicator.all_to_all(blocks_of(inputs), blocks_of(outputs), DataType::kFloat32);
  });
  EXPECT_THAT(errors, Each(HasSubstr("3 elements as rank 1 sends it; 2 elements as rank 2 expects it")));
}

TEST_P(Faults, ARankThatLeavesIsNamed) {
  const auto errors = job_.run([](Communicator& communicator, int rank) {
    if (rank != 1) communicator.barrier();
  });
  const std::string expected = "collective #1 (barrier) cannot finish: rank 1 exited or left the group";
  EXPECT_THAT(errors, ElementsAre(expected, "", expected));
}

TEST_P(Faults, ATimeoutSaysHowFarEachRankCame) {
  std::latch timed_out(1);
  const auto errors = job_.run([&](Communicator& communicator, int rank) {
    communicator.broadcast({}, DataType::kInt8, 0);
    if (rank == 0) communicator.set_timeout(std::chrono::milliseconds(700));
    if (rank == 2) timed_out.wait();
    if (rank == 0) {
      EXPECT_THROW(communicator.barrier(), GroupError);
      timed_out.count_down();
    }
    communicator.barrier();
    communicator.barrier();
  });
  EXPECT_THAT(errors, Each("collective #2 (barrier) timed out after 0.7 s waiting for rank 2. Last reached: "
                           "collective #2 (barrier) on ranks 0 and 1; collective #1 (broadcast) on rank 2"));
}

TEST_P(Faults, AMessageOfAnotherSizeIsNotDelivered) {
  const auto errors = job_.run([&](Communicator& communicator, int rank) {
    std::vector<float> data(4 - rank);
    const auto transfer = std::make_shared<Transfer>(block_of(data), DataType::kFloat32, 1 - rank, 0);
    if (rank == 0) communicator.mailbox().send(transfer);
    if (rank == 1) communicator.mailbox().receive(transfer);
    if (rank < 2) communicator.mailbox().wait(*transfer, job_.timeout);
    communicator.barrier();
  });
  EXPECT_THAT(errors, Each(HasSubstr("rank 0 sends 4 elements of float32; rank 1 expects 3 elements")));
}

TEST_P(Faults, AMessageOutlivesItsSenderButAReceiveDoesNot) {
  const auto errors = job_.run([&](Communicator& communicator, int rank) {
    std::vector<int32_t> data{rank + 41};
    Mailbox& mailbox = communicator.mailbox();
    const auto make = [&] {
      return std::make_shared<Transfer>(block_of(data), DataType::kInt32, 1 - rank, 0);
    };
    if (rank == 1) mailbox.send(make());
    if (rank != 0) return;
    while (!communicator.group().is_gone(1)) std::this_thread::yield();
    for (const auto& transfer : {make(), make()}) {
      mailbox.receive(transfer);
      mailbox.wait(*transfer, job_.timeout);
      EXPECT_EQ(data[0], 42);
    }
  });
  EXPECT_EQ(errors[0], "a receive by rank 0 cannot finish: rank 1 exited or left the group");
}

INSTANTIATE_TEST_SUITE_P(, Faults, ::testing::Values(1, 2));

TEST(SetUp, NamesTheRanksThatNeverCame) {
  World world;
  HostStore store(world, 1, 1);
  const GroupOptions options{
      .rank = 1, .size = 3, .timeout = std::chrono::milliseconds(50), .global_ranks = {4, 6, 8}};
  EXPECT_THAT(
      [&] { Communicator(store, options); },
      ::testing::ThrowsMessage<GroupError>("set-up timed out after 0.05 s waiting for ranks 4 and 8"));
}

TEST(SetUp, ReportsAShortageOfMemoryOnEveryRank) {
  const auto errors = Job{.size = 3, .buffer_bytes = size_t{1} << 56}.run([](Communicator&, int) {});
  // A rank that arrives after rank 0 has given up reports its own attempt.
  EXPECT_THAT(errors, Each(HasSubstr(" failed at set-up: cannot get ")));
}

TEST(Waiting, SleepsAfterAShortSpin) {
  const auto errors = Job{}.run([](Communicator& communicator, int rank) {
    const auto processor_seconds = [] {
      timespec used{};
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
      return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) * 1e-9;
    };
    if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    const double before = processor_seconds();
    communicator.barrier();
    EXPECT_LT(processor_seconds() - before, 0.05);
  });
  EXPECT_THAT(errors, Each(""));
}

}  // namespace
}  // namespace anypu::collectives::testing
