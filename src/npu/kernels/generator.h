#pragma once

#include <cstdint>
#include <optional>

#include <ATen/core/Generator.h>

namespace anypu::npu {

// A negative index means the current device. Neither starts the runtime.
const at::Generator& default_generator(int index);
at::Generator new_generator(int index);

// Names the random numbers of one launch. It is taken at the launch, so timing cannot change them.
struct RandomDraw {
  uint64_t seed = 0;
  uint64_t offset = 0;
};

// Advances the given generator, or else the device's default one.
RandomDraw draw_from(const std::optional<at::Generator>& generator, int device);

// The same as one seed, for a generator that keeps all of its 64 bits.
uint64_t seed_for(RandomDraw draw);

// A CPU generator, private to the calling thread, at the start of the draw's numbers.
const at::Generator& host_generator_for(RandomDraw draw);

}  // namespace anypu::npu
