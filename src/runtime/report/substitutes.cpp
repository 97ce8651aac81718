#include "runtime/report/substitutes.h"

#include <algorithm>
#include <array>

namespace anypu::runtime {
namespace {

constexpr std::array kSubstitutes{
    Substitute{.name = "_C_ascend", .untested = "vllm-ascend's own AscendC kernels"},
    Substitute{.name = "acl", .is_package = true, .untested = "the toolkit's runtime library"},
    Substitute{.name = "fla_npu", .is_package = true, .untested = "its AscendC kernels"},
    Substitute{.name = "mindspeed_ops",
               .supplied_to = "mindspeed.op_builder.builder",
               .untested = "MindSpeed's own C++ extensions"},
    Substitute{.name = "npugraph_ex", .is_package = true, .untested = "its graph passes and fused patterns"},
    Substitute{.name = "torchair", .is_package = true, .untested = "the card's graph compiler"},
    Substitute{.name = "triton", .untested = "whether Triton-Ascend's compiler accepts the kernels"},
    Substitute{.name = "vllm_ascend_C",
               .supplied_to = "vllm_ascend.device_allocator.camem",
               .untested = "vllm-ascend's own allocator for sleep mode"},
};

}  // namespace

std::span<const Substitute> all_substitutes() { return kSubstitutes; }

const Substitute* substitute_of(std::string_view operation) {
  const size_t scope = operation.find("::");
  if (scope == std::string_view::npos) return nullptr;
  const auto found = std::ranges::find(kSubstitutes, operation.substr(0, scope), &Substitute::name);
  return found == kSubstitutes.end() ? nullptr : &*found;
}

}  // namespace anypu::runtime
