#include "npu/launch/access.h"

namespace anypu::npu {

c10::DeleterFnPtr block_deleter = nullptr;

void StoragePart::destroy(void* part) { delete static_cast<StoragePart*>(part); }

}  // namespace anypu::npu
