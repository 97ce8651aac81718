// The vendor's operators on storages and their formats. They have no contract, since they compute nothing.

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "npu/aten/registration.h"
#include "npu/device/formats.h"
#include "npu/device/storage_parts.h"
#include "npu/device/swapped_memory.h"
#include "npu/errors.h"
#include "npu/findings/calls.h"
#include "npu/handles.h"

namespace anypu::npu {
namespace {

using DtypeCode = std::optional<int64_t>;

int (*bits_of_dtype_code)(int64_t) = nullptr;

int tile_bits_for(DtypeCode customize_dtype, DtypeCode input_dtype) {
  if (!customize_dtype && !input_dtype) return 0;
  // A byte holds two values of 4 bits, so a tile is half as many elements wide.
  const int in_byte = input_dtype && bits_of_dtype_code(*input_dtype) == 4 ? 2 : 1;
  return bits_of_dtype_code(customize_dtype ? *customize_dtype : *input_dtype) * in_byte;
}

// Tensors of a trace have no memory to tag, and a format changes no value.
bool has_no_memory_to_tag(const at::Tensor& tensor) {
  return tensor.is_meta() || at::isTensorSubclassLike(tensor);
}

at::Tensor cast_to_code(const at::Tensor& self, int64_t code, DtypeCode customize_dtype,
                        DtypeCode input_dtype) {
  const int tile_bits = tile_bits_for(customize_dtype, input_dtype);
  if (has_no_memory_to_tag(self)) return self.clone();
  count_vendor_operator("npu::npu_format_cast");
  return cast_format(self, static_cast<int>(code), tile_bits);
}

at::Tensor cast_like(const at::Tensor& self, const at::Tensor& other, DtypeCode customize_dtype,
                     DtypeCode input_dtype) {
  return cast_to_code(self, format_of(other), customize_dtype, input_dtype);
}

at::Tensor cast_in_place(const at::Tensor& self, int64_t code, DtypeCode customize_dtype,
                         DtypeCode input_dtype) {
  const int tile_bits = tile_bits_for(customize_dtype, input_dtype);
  if (has_no_memory_to_tag(self)) return self;
  count_vendor_operator("npu::npu_format_cast_");
  cast_format_in_place(self, static_cast<int>(code), tile_bits);
  return self;
}

at::Tensor fill_keeping_format(const at::Tensor& self, const at::Tensor& source, DtypeCode customize_dtype,
                               DtypeCode input_dtype) {
  tile_bits_for(customize_dtype, input_dtype);
  return self.copy_(source);
}

template <typename Ignored>
at::Tensor empty_in_format(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                           std::optional<at::Layout> layout, std::optional<at::Device> device,
                           std::optional<bool> pin_memory, int64_t code, Ignored /*hint*/) {
  const at::Tensor tensor = at::empty(size, dtype, layout, device.value_or(kNpu), pin_memory, std::nullopt);
  if (!has_no_memory_to_tag(tensor)) cast_format_in_place(tensor, static_cast<int>(code), 0);
  return tensor;
}

int64_t change_data_ptr(const at::Tensor& target, const at::Tensor& source, int64_t index) {
  const at::ScalarType dtype = target.scalar_type();
  TORCH_CHECK(
      dtype == source.scalar_type() && (dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16),
      "Expected float32, float16 or bfloat16 for both tensors, but got ", dtype, " and ",
      source.scalar_type(), pta_error(ErrorCode::kType));
  move_storage_into(target.storage(), source.storage(), index * target.element_size());
  return 0;
}

}  // namespace

void register_format_ops(int (*bits_of_dtype)(int64_t code)) {
  bits_of_dtype_code = bits_of_dtype;
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "npu", std::nullopt, __FILE__, __LINE__);
  const auto define = [&](const std::string& schema, auto kernel) { library.def(schema.c_str(), kernel); };
  const std::string dtypes = "*, int? customize_dtype=None, int? input_dtype=None)";
  const std::string factory =
      "(int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? "
      "pin_memory=None, "
      "int acl_format=2, ";
  define("npu_format_cast(Tensor self, int acl_format, " + dtypes + " -> Tensor", &cast_to_code);
  define("npu_format_cast.Tensor(Tensor self, Tensor dst, " + dtypes + " -> Tensor", &cast_like);
  define("npu_format_cast_(Tensor(a!) self, Tensor src, " + dtypes + " -> Tensor(a!)", &fill_keeping_format);
  define("npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, " + dtypes + " -> Tensor(a!)",
         &cast_in_place);
  define(
      "_npu_format_cast(Tensor self, int acl_format) -> Tensor",
      +[](const at::Tensor& self, int64_t code) { return cast_to_code(self, code, {}, {}); });
  define(
      "_npu_format_cast.aclnn(Tensor self, int acl_format, int customize_dtype) -> Tensor",
      +[](const at::Tensor& self, int64_t code, int64_t tile) { return cast_to_code(self, code, tile, {}); });
  define(
      "_npu_format_cast.input_dtype(Tensor self, int acl_format, int customize_dtype, int input_dtype) -> "
      "Tensor",
      +[](const at::Tensor& self, int64_t code, int64_t tile, int64_t held) {
        return cast_to_code(self, code, tile, held);
      });
  define("empty_with_format" + factory + "int? base_addr_aligned_kb=None) -> Tensor",
         &empty_in_format<DtypeCode>);
  define("unsafe_empty_with_format" + factory + "bool keep_format=False) -> Tensor", &empty_in_format<bool>);
  define("empty_with_swapped_memory(int[] size, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
         &empty_with_swapped_memory);
  define("npu_change_data_ptr(Tensor dst, Tensor src, int index) -> int", &change_data_ptr);
  define("get_storage_size(Tensor self) -> int", &physical_size);
  define(
      "get_npu_format(Tensor self) -> int",
      +[](const at::Tensor& self) -> int64_t { return format_of(self); });
}

}  // namespace anypu::npu
