#include "npu/launch/access.h"

namespace anypu::npu {

c10::DeleterFnPtr block_deleter = nullptr;

}  // namespace anypu::npu
