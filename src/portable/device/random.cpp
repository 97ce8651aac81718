#include "anypu/random.h"

#include <mutex>

#include <ATen/Context.h>

#include "portable/device/detection.h"

namespace anypu {
namespace {

at::Generator default_generator(OptionalDevice which) {
  return at::globalContext().defaultGenerator(portable::started_device(which));
}

void seed_device(c10::Device device, uint64_t seed) {
  at::Generator generator = default_generator(device);
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace

void manual_seed(uint64_t seed) {
  seed_device(c10::kCPU, seed);
  const auto type = at::getAccelerator(false);
  if (!type) return;
  for (int index = 0; index < device_count(*type); ++index) {
    seed_device({*type, static_cast<c10::DeviceIndex>(index)}, seed);
  }
}

at::Tensor rng_state(OptionalDevice which) {
  at::Generator generator = default_generator(which);
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_rng_state(const at::Tensor& state, OptionalDevice which) {
  // Loading a checkpoint with map_location moves the state too.
  const at::Tensor on_cpu = state.cpu().contiguous();
  at::Generator generator = default_generator(which);
  const std::lock_guard lock(generator.mutex());
  generator.set_state(on_cpu);
}

}  // namespace anypu
