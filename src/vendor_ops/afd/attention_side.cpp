// Waits for the experts' answers to a micro batch, and sums them.

#include <algorithm>
#include <span>

#include "vendor_ops/afd/addresses.h"
#include "vendor_ops/afd/polling.h"
#include "vendor_ops/afd/schemas.h"

namespace anypu::vendor_ops::afd {
namespace {

// Takes the flags of the next micro batch, unless `is_stopped` comes first. `flags` has a row for each.
bool take_answers(Context& context, const Tensor& flags, c10::function_ref<bool()> is_stopped) {
  const uint32_t next = (context.micro_batch_id + 1) % context.micro_batch_num;
  const std::span own(flags[next].data_ptr<int32_t>(), flags.size(1));
  const auto is_ready = [&] {
    return is_stopped() || std::ranges::all_of(own, [](int32_t& flag) { return load_flag(flag) == kReady; });
  };
  if (!poll_flags("the experts' answers", is_ready) || is_stopped()) return false;
  for (int32_t& flag : own) store_flag(flag, 0);
  context.micro_batch_id = next;
  return true;
}

void expect_micro_batch(const Context& context) {
  ANYPU_EXPECT_VALUE(context.micro_batch_id < context.micro_batch_num, "the context's micro_batch_id is ",
                     context.micro_batch_id, ", but it has ", context.micro_batch_num, " micro batches");
}

const Define<AttentionWorkerSchedulerInPlace> kAttentionScheduler({
    .contract = "input: int8[bytes]",
    .check = [](const auto& a, Sizes&) { admit_context(a.input); },
    .compute =
        [](const auto& a, Results) {
          const ContextMemory memory(a.input);
          Context& context = memory.context;
          ANYPU_EXPECT_VALUE(context.schedule_mode == kAttentionSide,
                             "the context's schedule_mode must be 1");
          ANYPU_EXPECT_VALUE(context.slots() > 0 && context.attention_data.address != 0,
                             "the context has no slots for tokens");
          expect_micro_batch(context);
          take_answers(context,
                       memory.sized_view("token_info_buf", context.attention_info,
                                         {context.micro_batch_num, context.slots()}),
                       [&] { return load_flag(context.run_flag) == 0; });
        },
});

// The copy holds the same addresses, so the window changes all the same.
const Define<AttentionWorkerScheduler> kAttentionSchedulerOnCopy({
    .compose = [](const auto& a) -> Tensors {
      return {a.call.call("npu::attention_worker_scheduler_", {{"input", a.input.clone()}})[0].toTensor()};
    },
});

at::ScalarType answer_dtype(const NpuAttentionWorkerCombine& a) {
  return a.token_dtype == 1 ? at::kBFloat16 : at::kHalf;
}

// The kernel takes the sizes from its arguments, and slots without gaps. The last is the shared expert's.
const Define<NpuAttentionWorkerCombine> kCombineAnswers({
    .contract = R"(schedule_context: int8[bytes], expert_scales: float32[tokens, choices], layer_id: int32[1],
                   need_schedule = 0|1)",
    .prepare = [](const auto& a) -> Outputs {
      ANYPU_EXPECT(a.hidden_size > 0, "hidden_size must be positive, but is ", a.hidden_size);
      admit_context(a.schedule_context);
      return {Output::tensor({a.expert_scales.sym_size(0), a.hidden_size}, answer_dtype(a)),
              Output::like(a.layer_id)};
    },
    .compute =
        [](const auto& a, Results out) {
          const ContextMemory memory(a.schedule_context);
          Context& context = memory.context;
          const int64_t tokens = a.expert_scales.size(0), choices = a.expert_scales.size(1);
          expect_micro_batch(context);
          if (a.need_schedule == 1) {
            const Tensor flags = memory.view("token_info_buf", context.attention_info,
                                             {context.micro_batch_num, tokens * (choices + 1)});
            if (!take_answers(context, flags, [] { return false; })) return;
          }
          const int64_t batch = context.micro_batch_id;
          const Tensor answers =
              as_float(memory.view("token_data_buf", context.attention_data,
                                   {batch + 1, tokens, choices + 1, a.hidden_size}, answer_dtype(a))[batch]);
          out[0].copy_((answers.narrow(1, 0, choices) * a.expert_scales.unsqueeze(2)).sum(1) +
                       answers.select(1, choices));
          out[1].copy_(a.layer_id + 1);
        },
});

}  // namespace
}  // namespace anypu::vendor_ops::afd
