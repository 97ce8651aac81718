// Registers PyTorch's Gloo back end for jobs without Python.

#define USE_C10D_GLOO
#include <sstream>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "portable/dist/backend_registry.h"
#include "portable/text.h"

namespace anypu::portable {
namespace {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                    int size, std::chrono::milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  auto options = Gloo::Options::create(timeout);
  std::istringstream interfaces{variable("GLOO_SOCKET_IFNAME")};
  for (std::string name; std::getline(interfaces, name, ',');) {
    options->devices.push_back(Gloo::createDeviceForInterface(name));
  }
  if (options->devices.empty()) options->devices.push_back(Gloo::createDefaultDevice());
  return c10::make_intrusive<Gloo>(store, rank, size, options);
}

[[maybe_unused]] const bool gloo_registered = (register_backend("gloo", c10::kCPU, make_gloo_backend), true);

}  // namespace
}  // namespace anypu::portable
