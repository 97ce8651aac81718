#pragma once

#include "npu/planner/invocation.h"

namespace anypu::npu {

std::shared_ptr<runtime::Selection> select_indexed_elements(const Invocation& invocation,
                                                            const runtime::Stream& stream);

// Tells the sanitizer, if it is on, that a call such as index_copy_ uses only some of its first argument's
// elements. The access borrows from this object.
class IndexedAccess {
 public:
  IndexedAccess(const Invocation& invocation, const runtime::Stream& stream, Accesses& accesses) {
    if (stream.observer() == nullptr) return;
    selection_ = select_indexed_elements(invocation, stream);
    if (selection_) accesses[0].selection = &selection_;
  }
  IndexedAccess(const IndexedAccess&) = delete;

 private:
  std::shared_ptr<runtime::Selection> selection_;
};

}  // namespace anypu::npu
