// Times the engine and Open MPI in the same processes, taking turns. bench_collectives.py starts it as
//   mpirun -n RANKS collectives_vs_mpi EMPTY_FOLDER BYTES...
// and reads one line a case: operation, bytes, the two median times in microseconds, and the same two when
// each call is preceded by writing its input, as in a real job. An unchanged input stays in its readers'
// caches.
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <mpi.h>

#include "collectives/communicator.h"

namespace {

using namespace anypu::collectives;
using Call = std::function<void()>;

class FolderStore : public Store {
 public:
  explicit FolderStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void set(const std::string& key, const std::string& value) override {
    const auto path = folder_ / key, draft = folder_ / (key + ".draft");
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(draft) << value;
    std::filesystem::rename(draft, path);
  }

  std::optional<std::string> find(const std::string& key) override {
    std::ifstream file(folder_ / key);
    std::string value;
    return std::getline(file, value) ? std::optional(value) : std::nullopt;
  }

 private:
  std::filesystem::path folder_;
};

// Microseconds a call, on the slowest rank.
double time_calls(const Call& call, int repeats) {
  call();
  const double start = MPI_Wtime();
  for (int i = 0; i < repeats; ++i) call();
  double each = (MPI_Wtime() - start) * 1e6 / repeats;
  MPI_Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return each;
}

std::string medians(const Call& engine, const Call& mpi) {
  constexpr int kRounds = 7;
  const int repeats = std::clamp(static_cast<int>(1e4 / time_calls(mpi, 2)), 1, 5000);
  std::vector<double> ours, theirs;
  for (int round = 0; round < kRounds; ++round) {
    ours.push_back(time_calls(engine, repeats));
    theirs.push_back(time_calls(mpi, repeats));
  }
  std::ranges::sort(ours);
  std::ranges::sort(theirs);
  return std::to_string(ours[kRounds / 2]) + " " + std::to_string(theirs[kRounds / 2]);
}

// `bytes` is the size of the larger buffer, but every rank's part has at least one element.
void compare_all(Communicator& engine, size_t bytes) {
  const int rank = engine.group().rank(), size = engine.group().size();
  const int count = static_cast<int>(bytes / sizeof(float)), part = std::max(count / size, 1);
  std::vector<float> input(std::max(count, part * size)), output(input.size());
  float *in = input.data(), *out = output.data();
  std::vector<Block> inputs, outputs;
  for (int peer = 0; peer < size; ++peer) {
    inputs.push_back({in + peer * part, static_cast<size_t>(part)});
    outputs.push_back({out + peer * part, static_cast<size_t>(part)});
  }
  constexpr DataType kFloat = DataType::kFloat32;
  const auto compare = [&](const char* name, int inputs_used, const Call& ours, const Call& mpi) {
    const auto after_writing = [&](const Call& call) {
      return [&] {
        std::memset(in, 0, inputs_used * sizeof(float));
        call();
      };
    };
    const std::string unchanged = medians(ours, mpi);
    const std::string written = medians(after_writing(ours), after_writing(mpi));
    if (rank == 0) std::cout << name << ' ' << bytes << ' ' << unchanged << ' ' << written << '\n';
  };
  compare(
      "all_reduce", count,
      [&] { engine.all_reduce({in, static_cast<size_t>(count)}, in, kFloat, Reduction::kSum); },
      [&] { MPI_Allreduce(MPI_IN_PLACE, in, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); });
  compare(
      "all_gather", part, [&] { engine.all_gather(inputs[0], outputs, kFloat); },
      [&] { MPI_Allgather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, MPI_COMM_WORLD); });
  compare(
      "reduce_scatter", count, [&] { engine.reduce_scatter(inputs, outputs[0], kFloat, Reduction::kSum); },
      [&] { MPI_Reduce_scatter_block(in, out, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); });
  compare(
      "all_to_all", count, [&] { engine.all_to_all(inputs, outputs, kFloat); },
      [&] { MPI_Alltoall(in, part, MPI_FLOAT, out, part, MPI_FLOAT, MPI_COMM_WORLD); });
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: mpirun -n RANKS " << argv[0] << " EMPTY_FOLDER BYTES...\n";
    return 2;
  }
  MPI_Init(&argc, &argv);
  GroupOptions options;
  MPI_Comm_rank(MPI_COMM_WORLD, &options.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &options.size);
  FolderStore store(argv[1]);
  Communicator engine(store, options);
  for (int i = 2; i < argc; ++i) compare_all(engine, std::stoul(argv[i]));
  MPI_Finalize();
}
