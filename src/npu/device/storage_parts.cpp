#include "npu/device/storage_parts.h"

#include "npu/errors.h"
#include "npu/launch/access.h"

namespace anypu::npu {
namespace {

int format_or_default(const c10::Storage& storage) {
  const int* tag = format_tag(storage.data_ptr());
  return tag == nullptr ? -1 : *tag;
}

void point_at(const c10::Storage& storage, void* address, StoragePart part) {
  storage.set_data_ptr({address, new StoragePart(std::move(part)), StoragePart::destroy, storage.device()});
}

}  // namespace

int* format_tag(const c10::DataPtr& data) {
  if (StoragePart* part = StoragePart::of(data)) return &part->format;
  runtime::Block* block = block_of(data);
  return block == nullptr ? nullptr : &block->format;
}

void move_storage_into(const c10::Storage& storage, const c10::Storage& whole, int64_t offset) {
  TORCH_CHECK(storage.device().is_privateuseone() && storage.device() == whole.device(),
              "Expected two tensors on one npu device, but got ", storage.device(), " and ", whole.device(),
              pta_error(ErrorCode::kParam));
  TORCH_CHECK(offset >= 0 && offset + storage.nbytes() <= whole.nbytes(),
              "Offsets overflow: ", storage.nbytes(), " bytes at ", offset, " do not fit in ", whole.nbytes(),
              pta_error(ErrorCode::kParam));
  if (storage.nbytes() == 0) return;
  char* const start = static_cast<char*>(whole.mutable_data());
  // The whole becomes a part too, so that resizing or moving it leaves the others their memory.
  if (StoragePart::of(whole.data_ptr()) == nullptr) {
    const int format = format_or_default(whole);
    point_at(whole, start,
             {std::make_shared<c10::DataPtr>(whole.set_data_ptr({nullptr, whole.device()})), format});
  }
  point_at(storage, start + offset,
           {StoragePart::of(whole.data_ptr())->allocation, format_or_default(storage)});
}

}  // namespace anypu::npu
