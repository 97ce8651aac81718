#include "vendor_ops/afd/holder.h"

#include <algorithm>
#include <cstring>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/safe_numerics.h>

#include "npu/handles.h"
#include "vendor_ops/afd/addresses.h"

namespace anypu::vendor_ops::afd {
namespace {

#define ANYPU_EXPECT_OF_HOLDER(condition, ...) \
  TORCH_CHECK(condition, "ScheduleContextHolder init return 1: ", __VA_ARGS__)

uint64_t info_bytes_of(const Context& context) {
  const uint64_t slots = uint64_t{context.micro_batch_size} * context.selected_expert_num;
  const bool is_ffn = context.schedule_mode == kFfnSide;
  const std::array<uint64_t, 4> factors{sizeof(int32_t), is_ffn ? context.session_num : 1,
                                        context.micro_batch_num, slots + (is_ffn ? kRecordHead : 0)};
  uint64_t bytes = 0;
  ANYPU_EXPECT_OF_HOLDER(!c10::safe_multiplies_u64(factors, &bytes) && bytes <= INT64_MAX,
                         "the flags would need more bytes than an address can count");
  return bytes;
}

void check_context_sizes(const Context& context) {
  ANYPU_EXPECT_OF_HOLDER(std::min({context.session_num, context.micro_batch_num, context.micro_batch_size,
                                   context.selected_expert_num, context.expert_num}) > 0,
                         "no count can be 0");
  ANYPU_EXPECT_OF_HOLDER(
      (context.attn_to_ffn_token_size | context.ffn_to_attn_token_size) % kAreaAlignment == 0,
      "both token sizes must be multiples of ", kAreaAlignment);
  ANYPU_EXPECT_OF_HOLDER(context.schedule_mode == kFfnSide || context.schedule_mode == kAttentionSide,
                         "schedule_mode must be 0 or 1, but is ", context.schedule_mode);
}

void clear_window(const Context& context, void* info, uint64_t bytes) {
  auto* const words = static_cast<int32_t*>(info);
  const uint64_t count = bytes / sizeof(int32_t);
  const bool is_ffn = context.schedule_mode == kFfnSide;
  std::fill_n(words, count, is_ffn ? INT32_MAX : 0);
  for (uint64_t record = 0; is_ffn && record < count; record += kRecordHead + context.slots())
    std::fill_n(words + record, kRecordHead, 0);
}

at::Tensor place_lists(Context& context, c10::Device device) {
  const uint64_t each = sizeof(int32_t) * context.session_num, step = aligned_area(each);
  const uint64_t experts = each * context.slots();
  at::Tensor lists = at::empty({static_cast<int64_t>(3 * step + aligned_area(experts))},
                               at::device(device).dtype(at::kChar));
  const auto start = reinterpret_cast<uintptr_t>(lists.const_data_ptr());
  context.layer_ids = {start, each};
  context.session_ids = {start + step, each};
  context.micro_batch_ids = {start + 2 * step, each};
  context.expert_ids = {start + 3 * step, experts};
  hide_from_sanitizer(lists);
  return lists;
}

std::string area_text(const char* name, Area area) {
  return c10::str(name, "_buf=", area.address, ", ", name, "_buf_size=", area.bytes, ", ");
}

}  // namespace

ScheduleContextHolder::ScheduleContextHolder(const Context& sizes, Area ffn_window, Area attention_window)
    : window_(sizes.schedule_mode == kFfnSide ? ffn_window : attention_window) {
  // The gaps between the fields must be 0 too.
  std::memset(static_cast<void*>(&context_), 0, sizeof(context_));
  std::memcpy(static_cast<void*>(&context_), &sizes, offsetof(Context, schedule_mode) + sizeof(int32_t));
}

void ScheduleContextHolder::init() {
  if (tensor_.defined()) return;
  check_context_sizes(context_);
  const Area info{window_.address, info_bytes_of(context_)};
  const uint64_t offset = aligned_area(info.bytes);
  ANYPU_EXPECT_OF_HOLDER(window_.address != 0 && window_.bytes > offset, "this mode's window has ",
                         window_.bytes, " bytes at ", window_.address, ", but its flags alone take ", offset);
  const c10::Device device = npu::npu_device(runtime::current_device());
  void* const flags = claim_window(device.index(), info);
  ANYPU_EXPECT_OF_HOLDER(flags != nullptr, "no live tensor of ", device, " has ", info.bytes, " bytes at ",
                         window_.address, ". Keep the tensor whose data_ptr() you passed");
  clear_window(context_, flags, info.bytes);

  const Area data{window_.address + offset, window_.bytes - offset};
  context_.run_flag = 1;
  if (context_.schedule_mode == kFfnSide) {
    context_.ffn_info = info;
    context_.ffn_data = data;
    lists_ = place_lists(context_, device);
  } else {
    context_.attention_info = info;
    context_.attention_data = data;
    context_.micro_batch_id = context_.micro_batch_num - 1;
  }
  const at::Tensor bytes = at::zeros({kContextBytes}, at::kChar);
  std::memcpy(bytes.data_ptr(), &context_, sizeof(context_));
  tensor_ = bytes.to(device);
  hide_from_sanitizer(tensor_);
}

at::Tensor ScheduleContextHolder::context_tensor() const {
  TORCH_CHECK(tensor_.defined(), "get_context_tensor returned 1: call init() first");
  return tensor_;
}

void ScheduleContextHolder::stop_schedule() {
  constexpr int64_t kFlagBytes = sizeof(Context::run_flag);
  context_tensor()
      .narrow(0, offsetof(Context, run_flag), kFlagBytes)
      .copy_(at::zeros({kFlagBytes}, at::kChar));
}

std::string ScheduleContextHolder::describe() const {
  if (!tensor_.defined()) return "Error: schedule context is not inited!";
  Context now{};
  std::memcpy(static_cast<void*>(&now), tensor_.cpu().const_data_ptr(), sizeof(now));
  const std::string common =
      c10::str("schedule context: schedule_mode=", now.schedule_mode, ", session_num=", now.session_num,
               ", micro_batch_num=", now.micro_batch_num, ", micro_batch_size=", now.micro_batch_size,
               ", selected_expert_num=", now.selected_expert_num, ", expert_num=", now.expert_num,
               ", attn_to_ffn_token_size=", now.attn_to_ffn_token_size,
               ", ffn_to_attn_token_size=", now.ffn_to_attn_token_size, ", run_flag=", now.run_flag);
  if (now.schedule_mode == kAttentionSide) {
    return c10::str(common, ", attention info: ", area_text("token_info", now.attention_info),
                    area_text("token_data", now.attention_data), "micro_batch_id=", now.micro_batch_id, ";");
  }
  return c10::str(common, ", ffn info: ", area_text("token_info", now.ffn_info),
                  area_text("token_data", now.ffn_data), "polling_index=", now.polling_index, ", ",
                  area_text("layer_ids", now.layer_ids), area_text("session_ids", now.session_ids),
                  area_text("micro_batch_ids", now.micro_batch_ids), area_text("expert_ids", now.expert_ids),
                  "out_num=", now.out_num, ";");
}

}  // namespace anypu::vendor_ops::afd
