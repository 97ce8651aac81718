#include "npu/kernels/global_flags.h"

#include <ATen/Context.h>

namespace anypu::npu {

GlobalFlags GlobalFlags::current() {
  static const at::Context& context = at::globalContext();
  return {c10::get_default_dtype_as_scalartype(), context.userEnabledMkldnn(),
          context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly()};
}

void GlobalFlags::apply() const {
  c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  at::globalContext().setUserEnabledMkldnn(mkldnn);
  at::globalContext().setDeterministicAlgorithms(deterministic, only_warns);
}

}  // namespace anypu::npu
