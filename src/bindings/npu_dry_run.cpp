#include <fcntl.h>
#include <sys/stat.h>

#include "bindings/python_traceback.h"
#include "bindings/submodule.h"
#include "npu/dry/accounting.h"
#include "npu/handles.h"

namespace anypu::bindings {
namespace {

using runtime::Ledger;
using runtime::MemoryKind;

// Never released, since memory may run out while the interpreter ends.
py::handle python_labeller;

void label_tensors(MemoryKind kind, const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_privateuseone() || !tensor.has_storage()) continue;
    Ledger::of_process().label(tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get(),
                               kind);
  }
}

// In nanoseconds, if the file system records it. Python cannot ask.
std::optional<int64_t> birth_of_file(const std::string& path, std::optional<int> folder, bool follows) {
  struct statx found{};
  const int flags = follows ? 0 : AT_SYMLINK_NOFOLLOW;
  if (statx(folder.value_or(AT_FDCWD), path.c_str(), flags, STATX_BTIME, &found) != 0 ||
      (found.stx_mask & STATX_BTIME) == 0)
    return std::nullopt;
  return found.stx_btime.tv_sec * 1'000'000'000 + found.stx_btime.tv_nsec;
}

const Submodule kNpuDryRun("npu", [](py::module_& module) {
  module.def("is_dry_run", [] { return runtime::Runtime::settings().dry_run; });
  module.def("most_steps", [] { return runtime::Runtime::settings().steps; });
  module.def("played_ranks", [] { return runtime::Runtime::settings().played_ranks; });
  module.def("report_paths", [] {
    const std::vector<std::string>& paths = runtime::Runtime::settings().reports;
    return std::vector<py::bytes>(paths.begin(), paths.end());
  });
  module.def("birth_of_file", birth_of_file);
  module.attr("MOST_VALUE_BYTES") = runtime::kMostValueBytes;
  py::enum_<MemoryKind>(module, "MemoryKind", py::module_local())
      .value("WEIGHTS", MemoryKind::kWeights)
      .value("GRADIENTS", MemoryKind::kGradients)
      .value("OPTIMIZER_STATE", MemoryKind::kOptimizerState)
      .value("BUFFERS", MemoryKind::kBuffers);
  module.def("label_memory", label_tensors);
  module.def("set_memory_labeller", [](py::function labeller) {
    python_labeller = labeller.release();
    npu::set_accounting_hooks({[] {
                                 const py::gil_scoped_acquire gil;
                                 python_labeller();
                               },
                               python_traceback});
  });
  module.def("excuse_failures_with", &runtime::Runtime::excuse_failures_with);
  module.def("begin_optimizer_step", [] { npu::set_in_optimizer_step(true); });
  module.def("end_optimizer_step", [](int64_t steps) {
    npu::set_in_optimizer_step(false);
    Ledger::of_process().end_step(steps);
  });
});

}  // namespace
}  // namespace anypu::bindings
