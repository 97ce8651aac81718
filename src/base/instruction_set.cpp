#include "base/instruction_set.h"

#include <stdexcept>

namespace anypu {

std::atomic<InstructionSet> chosen_instruction_set{available_instruction_sets().back()};

std::vector<InstructionSet> available_instruction_sets() {
  std::vector<InstructionSet> sets{InstructionSet::kPortable};
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with these two also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(InstructionSet::kAvx2);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
      sets.push_back(InstructionSet::kAvx512);
  }
#endif
  return sets;
}

void use_instruction_set(InstructionSet wanted) {
  if (wanted > available_instruction_sets().back()) {
    throw std::invalid_argument("This processor lacks the instruction set that was asked for.");
  }
  chosen_instruction_set = wanted;
}

bool is_amd_processor() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool has_bfloat16_products() {
#ifdef __x86_64__
  return instruction_set() == InstructionSet::kAvx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace anypu
