#pragma once

#include <vector>

namespace anypu {

enum class InstructionSet { kPortable, kAvx2, kAvx512 };

// Those that this processor has, the widest last.
std::vector<InstructionSet> available_instruction_sets();

// The one that kernels use: the widest, unless a test or a benchmark has chosen another. Thread-safe.
InstructionSet instruction_set();
void use_instruction_set(InstructionSet wanted);

}  // namespace anypu
