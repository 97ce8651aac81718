#pragma once

#include <string>

#include "collectives/group.h"

// Finds out what is wrong in a group, and says it.
namespace anypu::collectives {

// "collective #7 (all_reduce)", from a StepHeader's `reached`.
std::string name_collective(uint64_t reached);

// Says where the ranks' signatures differ in `step`, which all have published.
std::string explain_signatures(const Group& group, uint64_t step);

// Says that `from` sends another count than `to` expects in `step`.
std::string explain_counts(const Group& group, uint64_t step, int from, int to);

// "<what> timed out ... waiting for <missing>", and the last collective that each rank reached.
std::string explain_timeout(const Group& group, const std::string& what, Timeout timeout,
                            std::span<const int> missing);

std::string explain_absence(const Group& group, const std::string& what, std::span<const int> gone);

}  // namespace anypu::collectives
