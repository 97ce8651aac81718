#include "portable/dist/launcher.h"

#include <limits>
#include <sstream>
#include <unistd.h>

#include <c10/util/Exception.h>

#include "portable/text.h"

namespace anypu::portable {
namespace {

struct LauncherVariables {
  const char* launcher;
  const char* rank;
  const char* world_size;
  const char* local_rank = nullptr;
  const char* local_world_size = nullptr;
};

constexpr LauncherVariables kTorchrun{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr LauncherVariables kOpenMpi{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr LauncherVariables kMpich{"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
constexpr LauncherVariables kSlurm{"srun", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"};

// Launchers write -1 for "not set".
std::optional<int> read_count(const char* name) {
  const std::string text = variable(name);
  if (text.empty() || text == "-1") return std::nullopt;
  const auto value = to_integer(text);
  TORCH_CHECK_VALUE(value && *value >= 0 && *value <= std::numeric_limits<int>::max(), name,
                    " must be a whole number that is not negative, but is ", quote(text));
  return value;
}

// A batch script has SLURM_PROCID and the job's task count too, but is a single process.
bool in_slurm_step() {
  const bool in_step = !variable("SLURM_STEP_ID").empty() || !variable("SLURM_STEPID").empty();
  return read_count(kSlurm.rank) && (in_step || variable("SLURM_JOB_ID").empty());
}

// The innermost launcher counts: torchrun runs under the others, and mpirun under Slurm.
std::optional<LauncherVariables> find_launcher() {
  if (read_count(kTorchrun.rank)) return kTorchrun;
  if (read_count(kOpenMpi.rank)) return kOpenMpi;
  // srun sets PMI_RANK as well, but not the local rank that goes with it.
  if (read_count(kMpich.rank) && (read_count(kMpich.local_rank) || !in_slurm_step())) return kMpich;
  if (!in_slurm_step()) return std::nullopt;
  LauncherVariables slurm = kSlurm;
  if (read_count("SLURM_STEP_NUM_TASKS")) slurm.world_size = "SLURM_STEP_NUM_TASKS";
  return slurm;
}

// Slurm lists the tasks of every node, as in "4(x2),3".
std::optional<int> slurm_tasks_on_this_node(Placement& placement) {
  const char* name =
      variable("SLURM_STEP_TASKS_PER_NODE").empty() ? "SLURM_TASKS_PER_NODE" : "SLURM_STEP_TASKS_PER_NODE";
  if (variable(name).empty()) {
    return read_count("SLURM_NNODES") == 1 ? std::optional(placement.world_size) : std::nullopt;
  }
  placement.variables.emplace_back(name);
  int64_t node = read_count("SLURM_NODEID").value_or(0);
  std::istringstream runs{variable(name)};
  for (std::string run; std::getline(runs, run, ',');) {
    const size_t repeat = run.ends_with(')') ? run.find("(x") : std::string::npos;
    const auto tasks = parse_number<int>(run.substr(0, repeat));
    const auto nodes =
        repeat == std::string::npos ? 1 : to_integer(run.substr(repeat + 2, run.size() - repeat - 3));
    if (!tasks || nodes < 1) break;
    if (node < *nodes) return tasks;
    node -= *nodes;
  }
  TORCH_CHECK_VALUE(false, name, " is ", quote(variable(name)),
                    ", which has no task count for this SLURM_NODEID");
}

std::string job_id() {
  std::string id;
  for (const char* name : {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID"}) {
    id.append(variable(name)).append("/");
  }
  return id == "////" ? std::to_string(getppid()) : id;
}

}  // namespace

Placement read_placement() {
  const auto names = find_launcher();
  if (!names) return {};
  Placement placement{.launcher = names->launcher, .job = job_id()};
  const auto read = [&](const char* name) {
    const auto value = read_count(name);
    if (value) placement.variables.emplace_back(name);
    return value;
  };
  placement.rank = *read(names->rank);
  const auto world_size = read(names->world_size);
  TORCH_CHECK_VALUE(world_size || placement.rank == 0, names->rank, " is ", placement.rank, ", but ",
                    names->world_size, " is not set");
  placement.world_size = world_size.value_or(1);
  placement.local_rank = read(names->local_rank);
  placement.local_world_size =
      names->local_world_size ? read(names->local_world_size) : slurm_tasks_on_this_node(placement);

  const auto check_below = [](const char* name, int value, const char* bound_name, int bound) {
    TORCH_CHECK_VALUE(value < bound, name, " is ", value, ", which must be less than ", bound_name, " (",
                      bound, ")");
  };
  check_below(names->rank, placement.rank, names->world_size, placement.world_size);
  if (placement.local_world_size) {
    const char* name = names->local_world_size ? names->local_world_size : "the node's task count";
    TORCH_CHECK_VALUE(*placement.local_world_size > 0 && *placement.local_world_size <= placement.world_size,
                      name, " is ", *placement.local_world_size, ", which must be from 1 to ",
                      names->world_size, " (", placement.world_size, ")");
    if (!placement.local_rank) placement.local_rank = placement.rank % *placement.local_world_size;
    check_below(names->local_rank, *placement.local_rank, name, *placement.local_world_size);
  } else if (placement.local_rank && placement.world_size > 1) {
    check_below(names->local_rank, *placement.local_rank, names->world_size, placement.world_size);
  }
  return placement;
}

}  // namespace anypu::portable
