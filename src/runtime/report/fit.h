#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"

namespace anypu::runtime {

// In the order of MemoryKind.
inline constexpr std::array<std::string_view, 5> kMemoryKinds{"weights", "gradients", "optimizer state",
                                                              "activations", "buffers"};

inline constexpr std::string_view kLeftOutOfFit =
    "This is an estimate. It leaves out large workspaces of kernels, and what the card's runtime keeps for "
    "itself.";

// The answer of a dry run, as a reader is shown it. Paths are from the project's root.
struct Fit {
  struct Holder {
    std::string kind;
    std::string place;
    int64_t bytes;
    int64_t tensors;
  };
  // One device of one rank.
  struct Row {
    std::string name() const;
    int64_t outside() const { return workspace + collective_buffers + attention; }
    int64_t usable() const { return std::max<int64_t>(capacity - (counts_outside ? outside() : 0), 0); }
    bool fits() const { return shortages == 0 && is_finished; }
    std::string verdict() const;
    // Sentences on what is live at the peak by kind, on fragmentation, and on what lies outside the
    // allocator.
    std::vector<std::string> details() const;

    int64_t rank, device, steps, capacity, allocated, reserved, reserved_at_peak, workspace,
        collective_buffers, attention;
    // With --memory, all of the capacity is the allocator's.
    bool counts_outside;
    bool is_finished;
    int64_t shortages, requested, lacking;
    std::string shortage_place;
    // The largest first.
    std::vector<Holder> live;
  };

  // Each is a process of the JSON report. Those of other runs than dry ones are passed over.
  explicit Fit(std::span<const Json> processes, bool has_failed = false);

  std::string verdict() const;
  // There must be a row.
  const Row& fullest() const;
  // For the terminal. Empty if no process ran dry.
  std::string table() const;

  bool is_dry_run = false;
  std::string chip;
  std::vector<Row> rows;
  // By place and operator.
  std::map<std::pair<std::string, std::string>, int64_t> unknown_reads;
};

// The table of the processes that left their figures in the folder.
std::string fit_table_of_folder(const std::string& folder, bool has_failed);

}  // namespace anypu::runtime
