#pragma once

#include <string>

#include "numerics/hifloat8.h"

// The codec as CUDA C++, around tables that the reference fills. Each source defines the kernel
//   run(const From* from, To* to, long long count)
namespace anypu::numerics {

std::string gpu_encoder_source(Encoding encoding);
std::string gpu_decoder_source(Format format);

}  // namespace anypu::numerics
