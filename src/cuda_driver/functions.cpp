#include "cuda_driver/functions.h"

#include <dlfcn.h>
#include <filesystem>
#include <string>

#include <ATen/Context.h>

namespace anypu::cuda_driver {
namespace {

std::string file_of(Library library) {
  if (library == Library::kDriver) return "libcuda.so.1";
  if (library == Library::kManagement) return "libnvidia-ml.so.1";
  // This library of PyTorch's exists to bring in the NVRTC that matches it.
  Dl_info torch{};
  dladdr(reinterpret_cast<void*>(&at::globalContext), &torch);
  return std::filesystem::path(torch.dli_fname).replace_filename("libcaffe2_nvrtc.so");
}

}  // namespace

void* find_function(Library library, const char* name) {
  if (void* function = dlsym(RTLD_DEFAULT, name)) return function;
  void* const opened = dlopen(file_of(library).c_str(), RTLD_LAZY);
  return opened != nullptr ? dlsym(opened, name) : nullptr;
}

void throw_failure(const char* name, int status) {
  TORCH_CHECK(status != Function<>::kMissing, name, " was not found. Is NVIDIA's driver installed?");
  TORCH_CHECK(false, name, " failed with status ", status);
}

}  // namespace anypu::cuda_driver
