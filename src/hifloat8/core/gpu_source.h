#pragma once

#include <string>

#include "hifloat8/core/codec.h"

// The codec as CUDA C++, around tables that the reference fills. Each source defines the kernel
//   run(const From* from, To* to, long long count)
namespace anypu::hifloat8::core {

std::string gpu_encoder_source(Encoding encoding);
std::string gpu_decoder_source(Format format);

}  // namespace anypu::hifloat8::core
