#pragma once

#include "torch_compat/python_traceback.h"

namespace anypu::bindings {

// Who allocates, for a memory snapshot.
inline std::shared_ptr<void> python_traceback() {
  return torch::CapturedTraceback::gather(/*python=*/true, /*script=*/true, /*cpp=*/false);
}

}  // namespace anypu::bindings
