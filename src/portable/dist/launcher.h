#pragma once

#include <optional>
#include <string>
#include <vector>

namespace anypu::portable {

// What the launcher's environment variables say. A process that none started is rank 0 of 1.
struct Placement {
  // Empty without a launcher.
  std::string launcher;
  int rank = 0;
  int world_size = 1;
  std::optional<int> local_rank;
  std::optional<int> local_world_size;
  // Equal for the ranks of one job on one host, and different for jobs that run at the same time.
  std::string job;
  // The variables that the four numbers came from.
  std::vector<std::string> variables;
};

// Throws, naming the variable, if the values make no sense.
Placement read_placement();

}  // namespace anypu::portable
