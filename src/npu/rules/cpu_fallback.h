#pragma once

#include <string>

#include "npu/findings/findings.h"

namespace anypu::npu {

// The finding for an operator that a card runs on the CPU. It always raises if the vendor's switch forbids
// that.
CardFinding fallback_of(const std::string& name);

// `words` are those of the card's warning, which programs filter by.
void warn_of_fallback_once(const std::string& name, const char* words);

}  // namespace anypu::npu
