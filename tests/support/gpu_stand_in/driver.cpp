// The few functions of NVRTC and of the driver that compiling and launching a kernel takes. The host's
// compiler builds the source, and a grid's threads run one after another.
#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "stand_in.h"

namespace stand_in {
namespace {

// The threads of a block run twice: up to the one barrier, and then all the way.
constexpr const char* kPrelude = R"(
#define __device__
#define __global__
#define __shared__ static
#define __syncthreads() if (before_barrier) return
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
static bool before_barrier;
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
)";
constexpr const char* kGrid = R"(
extern "C" void run_grid(unsigned blocks, unsigned threads, void* from, void* to, long long count) {
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (int pass = 0; before_barrier = pass == 0, pass < 2; ++pass)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) run((From*)from, (To*)to, count);
}
)";

using Grid = void (*)(unsigned blocks, unsigned threads, void* from, void* to, int64_t count);

struct Program {
  std::string source;
  void* library = nullptr;
};

void* build(const std::string& source) {
  static std::atomic<int> built{0};
  const std::string stem =
      std::filesystem::temp_directory_path() / c10::str("stand-in-", getpid(), "-", built++);
  const std::string input = stem + ".cpp", output = stem + ".so",
                    path = c10::str("PATH=", std::getenv("PATH"));
  std::ofstream(input) << kPrelude << source << kGrid;
  const std::array<const char*, 9> command{"c++",         "-O1", "-fno-strict-aliasing", "-shared", "-fPIC",
                                           input.c_str(), "-o",  output.c_str()};
  const std::array<const char*, 2> environment{path.c_str()};
  pid_t compiler = 0;
  if (posix_spawnp(&compiler, command[0], nullptr, nullptr, const_cast<char**>(command.data()),
                   const_cast<char**>(environment.data())) == 0)
    waitpid(compiler, nullptr, 0);
  void* library = dlopen(output.c_str(), RTLD_NOW);
  std::filesystem::remove(input);
  std::filesystem::remove(output);
  return library;
}

int answer(auto* result, auto value) {
  *result = value;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvrtcCreateProgram(Program** program, const char* source) { return answer(program, new Program{source}); }
int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}
int nvrtcCompileProgram(Program* program) {
  program->library = build(program->source);
  return program->library == nullptr ? 1 : 0;
}
int nvrtcGetCUBINSize(Program* /*program*/, size_t* size) { return answer(size, sizeof(void*)); }
int nvrtcGetCUBIN(Program* program, void** code) { return answer(code, program->library); }

int cuDeviceGet(int* handle, int index) { return answer(handle, index); }
int cuDeviceGetAttribute(int* value) { return answer(value, 2); }
int cuCtxGetCurrent(const void** context) { return answer(context, kPrelude); }
int cuModuleLoadData(void** module, void* const* code) { return answer(module, *code); }
int cuModuleGetFunction(void** function, void* module) { return answer(function, dlsym(module, "run_grid")); }

int cuLaunchKernel(Grid grid, unsigned blocks, unsigned /*y*/, unsigned /*z*/, unsigned threads,
                   unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/, intptr_t stream, void** arguments) {
  const auto pointer = [&](int index) { return real_address(*static_cast<void**>(arguments[index])); };
  defer(c10::Stream(c10::Stream::UNSAFE, current_stream().device(), stream),
        [=, from = pointer(0), to = pointer(1), count = *static_cast<int64_t*>(arguments[2])] {
          grid(blocks, threads, from, to, count);
        });
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace stand_in
