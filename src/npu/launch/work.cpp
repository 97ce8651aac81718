#include "npu/launch/work.h"

#include "npu/errors.h"
#include "npu/kernels/kernel_warnings.h"

namespace anypu::npu {

std::unique_ptr<Work> Work::rebound(std::string_view argument, const c10::IValue& /*value*/) const {
  C10_THROW_ERROR(NotImplementedError, c10::str(name, " keeps no argument by name, so '", argument,
                                                "' cannot be changed", pta_error(ErrorCode::kNotSupported)));
}

void Work::run() {
  const c10::WarningUtils::WarningHandlerGuard warnings(deferring_warning_handler());
  try {
    execute(resolve(draw_));
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
}

std::span<const runtime::Touch> Work::touches() {
  for (const Access& access : std::exchange(accesses_, {})) {
    int64_t elements = 1;
    int64_t span = 1;
    for (size_t dim = 0; dim < access.sizes.size(); ++dim) {
      elements *= access.sizes[dim];
      span += (access.sizes[dim] - 1) * access.strides[dim];
    }
    if (access.allocation.number == 0 || elements == 0) continue;
    const auto* first = static_cast<const char*>(access.first);
    touches_.push_back({access.allocation, first, first + span * access.item_size,
                        access.mode != Access::Mode::kWrite, access.writes(), elements == span});
  }
  return {touches_.data(), touches_.size()};
}

}  // namespace anypu::npu
