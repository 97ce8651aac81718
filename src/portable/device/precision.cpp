#include "anypu/precision.h"

#include "portable/device/vendors.h"

namespace anypu {

Precision precision(OptionalDevice which) {
  const auto get = portable::vendor_of(device(which).type()).precision;
  return get ? get() : Precision{};
}

void set_precision(const Precision& wanted, OptionalDevice which) {
  if (const auto set = portable::vendor_of(device(which).type()).set_precision) set(wanted);
}

}  // namespace anypu
