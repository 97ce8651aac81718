#include "base/instruction_set.h"

#include <atomic>
#include <stdexcept>

namespace anypu {
namespace {

std::atomic<InstructionSet>& chosen_set() {
  static std::atomic<InstructionSet> chosen{available_instruction_sets().back()};
  return chosen;
}

}  // namespace

std::vector<InstructionSet> available_instruction_sets() {
  std::vector<InstructionSet> sets{InstructionSet::kPortable};
#ifdef __x86_64__
  // Every processor with these two also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(InstructionSet::kAvx2);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
      sets.push_back(InstructionSet::kAvx512);
  }
#endif
  return sets;
}

InstructionSet instruction_set() { return chosen_set().load(std::memory_order_relaxed); }

void use_instruction_set(InstructionSet wanted) {
  if (wanted > available_instruction_sets().back()) {
    throw std::invalid_argument("This processor lacks the instruction set that was asked for.");
  }
  chosen_set() = wanted;
}

}  // namespace anypu
