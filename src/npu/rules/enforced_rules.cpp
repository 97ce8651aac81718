// What the facts of chip.tsv change in PyTorch's operators.

#include "npu/rules/enforced_rules.h"

#include <algorithm>
#include <bitset>

#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/clone_native.h>
#include <ATen/ops/constant_pad_nd_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/to_native.h>
#include <c10/util/ScopeExit.h>

#include "npu/errors.h"
#include "npu/findings/findings.h"
#include "npu/handles.h"
#include "npu/kernels/library.h"
#include "npu/kernels/shapes_only.h"
#include "npu/rules/arguments.h"
#include "npu/rules/format_rules.h"
#include "npu/rules/operator_rules.h"

namespace anypu::npu {
namespace {

using MemoryFormat = std::optional<at::MemoryFormat>;

// PyTorch's composites ask for the format that their input's strides suggest. That is not the user's doing,
// and a card has kernels of its own for them, so while one runs that format passes.
constinit thread_local at::MemoryFormat inherited_format = at::MemoryFormat::Contiguous;

template <auto Composite>
struct InheritingFormat;
template <typename... Arguments, at::Tensor (*Composite)(const at::Tensor&, Arguments...)>
struct InheritingFormat<Composite> {
  static at::Tensor call(const at::Tensor& self, Arguments... arguments) {
    const auto restore = c10::make_scope_exit([outer = inherited_format] { inherited_format = outer; });
    inherited_format = self.suggest_memory_format();
    return Composite(self, arguments...);
  }
};

template <auto Composite>
struct KeepingPrivateFormat;
template <typename... Arguments, at::Tensor (*Composite)(const at::Tensor&, Arguments...)>
struct KeepingPrivateFormat<Composite> {
  static at::Tensor call(const at::Tensor& self, Arguments... arguments) {
    at::Tensor result = InheritingFormat<Composite>::call(self, arguments...);
    if (!formats_matter() || !result.is_privateuseone()) return result;
    if (const auto format = format_kept_from(self)) give_format(result, format);
    return result;
  }
};

// Along the last dimension a card counts the padding of float4 in values, two to an element.
at::Tensor pad_on_card(const at::Tensor& self, c10::IntArrayRef pad, const at::Scalar& value) {
  if (std::string_view(c10::toString(self.scalar_type())) != "Float4_e2m1fn_x2" || pad.size() < 2 ||
      std::ranges::max(pad) <= 0)
    return at::native::constant_pad_nd(self, pad, value);
  TORCH_CHECK(pad[0] % 2 == 0 && pad[1] % 2 == 0 && value.equal(0),
              "float4 is padded only with zeros, and along its last dimension by even numbers of them",
              ops_error(ErrorCode::kParam));
  std::vector<int64_t> bytes = pad.vec();
  bytes[0] /= 2;
  bytes[1] /= 2;
  return at::native::constant_pad_nd(self.view(at::kByte), bytes, 0).view(self.scalar_type());
}

using DtypeSet = std::bitset<static_cast<size_t>(at::ScalarType::Undefined)>;

DtypeSet dtypes_that_the_chip_lacks() {
  DtypeSet lacking;
  for (const chip::CallRule* rule :
       rulebook().rules_for(kCreatingOperator.name, kCreatingOperator.overload_name)) {
    for (size_t code = 0; code < lacking.size() && rule->effect == chip::Effect::kRaises; ++code) {
      const auto arguments = [code](std::string_view name) {
        return name == "dtype" ? chip::Value(dtype_name(static_cast<at::ScalarType>(code))) : chip::kUnknown;
      };
      if (rule->complaint(arguments)) lacking.set(code);
    }
  }
  return lacking;
}

at::Tensor cast_without_float64(const at::Tensor& self, at::ScalarType dtype, bool non_blocking, bool copy,
                                MemoryFormat format) {
  // Inside another operator the cast is PyTorch's way of composing it, where a card has a kernel of its own.
  const bool inside_operator = c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
  if (dtype == at::kDouble && self.scalar_type() != at::kDouble && !inside_operator) {
    note_finding(runtime::Rule::kFloat64Cast, "aten::to", "A cast to float64 gives float32 on the card.");
    TORCH_WARN_ONCE(chip().name, " does not cast to float64, so the result is float32.");
    dtype = at::kFloat;
  }
  return at::native::to(self, dtype, non_blocking, copy, format);
}

}  // namespace

void register_enforced_rules() {
  using c10::DispatchKey;
  if (!chip().casts_to_float64) {
    for (const DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
      kernel_library("aten", key).impl("to.dtype", TORCH_FN(cast_without_float64));
    }
  }
  if (!chip().has_channels_last) {
    kernel_library()
        .impl("clone", TORCH_FN(KeepingPrivateFormat<at::native::clone>::call))
        .impl("_to_copy", TORCH_FN(InheritingFormat<at::native::_to_copy>::call))
        .impl("empty_like", TORCH_FN(KeepingPrivateFormat<at::native::empty_like>::call))
        .impl("constant_pad_nd", TORCH_FN(InheritingFormat<pad_on_card>::call));
  }
}

void check_chip_can_create(at::ScalarType dtype, MemoryFormat format) {
  static const DtypeSet lacking = dtypes_that_the_chip_lacks();
  TORCH_CHECK(!lacking.test(static_cast<size_t>(dtype)), chip().name, " has no data type for ", dtype,
              ops_error(ErrorCode::kNotSupported));
  const bool channels_last =
      format == at::MemoryFormat::ChannelsLast || format == at::MemoryFormat::ChannelsLast3d;
  TORCH_CHECK(!channels_last || chip().has_channels_last || format == inherited_format || computing_shapes(),
              chip().name, " supports only the contiguous and preserve memory formats, not channels_last",
              ops_error(ErrorCode::kNotSupported));
}

}  // namespace anypu::npu
