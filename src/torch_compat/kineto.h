#pragma once

// Out-of-tree devices can give the profiler a timeline only where PyTorch ships these headers.
#if __has_include(<torch/csrc/profiler/standalone/privateuse1_profiler.h>) && __has_include(<libkineto.h>)
#define ANYPU_HAS_KINETO_PLUGINS 1
#define USE_KINETO
#define FMT_HEADER_ONLY 1

#include <libkineto.h>
#include <output_base.h>
#include <time_since_epoch.h>

#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

namespace anypu::torch_compat {

// ResourceInfo was a class with a constructor, and is now an aggregate with its members in another order.
template <typename Info = libkineto::ResourceInfo>
Info stream_resource(int device, int stream) {
  const std::string name = "stream " + std::to_string(stream);
  if constexpr (std::is_aggregate_v<Info>) {
    return {.id = stream, .sortIndex = stream, .deviceId = device, .name = name};
  } else {
    return Info(device, stream, stream, name);
  }
}

}  // namespace anypu::torch_compat
#else
#define ANYPU_HAS_KINETO_PLUGINS 0
#endif
