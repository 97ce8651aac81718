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

at::Tensor weak_alias_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone(), "Expected an npu tensor, but got one on ", tensor.device(),
              pta_error(ErrorCode::kParam));
  const c10::Storage& original = tensor.storage();
  const c10::Storage storage(c10::Storage::use_byte_size_t(), original.nbytes(), {nullptr, tensor.device()});
  point_at(storage, original.mutable_data(), {std::make_shared<c10::DataPtr>(), format_or_default(original)});
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage),
                                                              c10::DispatchKey::PrivateUse1, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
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
