// Waits for the attention workers' tokens, and sorts them by expert.

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/unique_consecutive.h>

#include "vendor_ops/afd/addresses.h"
#include "vendor_ops/afd/polling.h"
#include "vendor_ops/afd/schemas.h"

namespace anypu::vendor_ops::afd {
namespace {

// The scheduler fills a record that it has taken byte by byte. Batching writes INT32_MAX.
constexpr int32_t kTakenExpert = 0x7F7F7F7F;
constexpr int32_t kFirstInvalidExpert = 1000000;

// What each session has sent for each micro batch.
struct Records {
  int32_t& flag(int64_t session, int64_t batch) const {
    return words.data_ptr<int32_t>()[session * words.stride(0) + batch * words.stride(1)];
  }
  bool are_ready(int64_t first, int64_t count, int64_t batch) const {
    for (int64_t session = first; session < first + count; ++session) {
      if (load_flag(flag(session, batch)) != kReady) return false;
    }
    return true;
  }
  // Copies the experts' ids, and lets the sender go on.
  void take(int64_t session, int64_t batch, const Tensor& into, int32_t left_behind) const {
    const Tensor experts = words[session][batch].slice(0, kRecordHead);
    into.copy_(experts);
    experts.fill_(left_behind);
    store_flag(flag(session, batch), 0);
  }

  Tensor words;
};

void expect_polling_index(const Context& context) {
  ANYPU_EXPECT_VALUE(context.polling_index < context.micro_batch_num, "the context's polling_index is ",
                     context.polling_index, ", but it has ", context.micro_batch_num, " micro batches");
}

// The first session of each group that is ready, with its lowest micro batch that is. Where all sessions are
// one group, the micro batches take turns.
std::vector<std::pair<int64_t, int64_t>> ready_groups(const Context& context, const Records& records,
                                                      int64_t size) {
  const bool take_turns = size == context.session_num;
  const auto lowest = static_cast<int64_t>(take_turns ? context.polling_index : 0);
  const int64_t end = take_turns ? lowest + 1 : context.micro_batch_num;
  std::vector<std::pair<int64_t, int64_t>> ready;
  for (int64_t first = 0; first < context.session_num; first += size) {
    int64_t batch = lowest;
    while (batch < end && !records.are_ready(first, size, batch)) ++batch;
    if (batch < end) ready.emplace_back(first, batch);
  }
  return ready;
}

void schedule_ffn(const FfnWorkerSchedulerInPlace& a, Results /*out*/) {
  const ContextMemory memory(a.input);
  Context& context = memory.context;
  const int64_t sessions = context.session_num, size = a.sync_group_size;
  ANYPU_EXPECT_VALUE(context.schedule_mode == kFfnSide, "the context's schedule_mode must be 0");
  ANYPU_EXPECT_VALUE(context.slots() > 0 && context.ffn_data.address != 0,
                     "the context has no slots for tokens");
  ANYPU_EXPECT_VALUE(size > 0 && size <= sessions && sessions % size == 0, "sync_group_size must divide the ",
                     sessions, " sessions, but is ", size);
  expect_polling_index(context);
  const Records records{
      memory.sized_view("token_info_buf", context.ffn_info,
                        {sessions, context.micro_batch_num, kRecordHead + context.slots()})};
  const Tensor layers = memory.sized_view("layer_ids_buf", context.layer_ids, {sessions});
  const Tensor senders = memory.sized_view("session_ids_buf", context.session_ids, {sessions});
  const Tensor batches = memory.sized_view("micro_batch_ids_buf", context.micro_batch_ids, {sessions});
  const Tensor experts = memory.sized_view("expert_ids_buf", context.expert_ids, {sessions, context.slots()});

  context.out_num = 0;
  std::vector<std::pair<int64_t, int64_t>> ready;
  poll_flags("the attention workers' tokens", [&] {
    if (load_flag(context.run_flag) == 0) return true;
    ready = ready_groups(context, records, size);
    return !ready.empty();
  });
  for (const auto& [first, batch] : ready) {
    for (int64_t session = first; session < first + size; ++session) {
      const int64_t place = context.out_num++;
      layers[place].copy_(records.words[session][batch][1]);
      senders[place].fill_(session);
      batches[place].fill_(batch);
      records.take(session, batch, experts[place], kTakenExpert);
    }
  }
  if (size == sessions && !ready.empty())
    context.polling_index = (context.polling_index + 1) % context.micro_batch_num;
}

const Define<FfnWorkerSchedulerInPlace> kFfnScheduler({
    .contract = "input: int8[bytes], execute_mode = 0",
    .check = [](const auto& a, Sizes&) { admit_context(a.input); },
    .compute = schedule_ffn,
});

// The copy holds the same addresses, so the window and the lists change all the same.
const Define<FfnWorkerScheduler> kFfnSchedulerOnCopy({
    .compose = [](const auto& a) -> Tensors {
      return {a.call.call("npu::ffn_worker_scheduler_", {{"input", a.input.clone()}})[0].toTensor()};
    },
});

// A row for each record that was taken.
struct TakenRecords {
  Tensor sessions, batches, experts;
};

TakenRecords taken_by_scheduler(const ContextMemory& memory) {
  const Context& context = memory.context;
  const int64_t count = context.out_num;
  return {memory.view("session_ids_buf", context.session_ids, {count}),
          memory.view("micro_batch_ids_buf", context.micro_batch_ids, {count}),
          memory.view("expert_ids_buf", context.expert_ids, {count, context.slots()})};
}

TakenRecords take_from_all_sessions(const ContextMemory& memory) {
  Context& context = memory.context;
  expect_polling_index(context);
  const int64_t sessions = context.session_num;
  const auto batch = static_cast<int64_t>(context.polling_index);
  const Records records{memory.view("token_info_buf", context.ffn_info,
                                    {sessions, context.micro_batch_num, kRecordHead + context.slots()})};
  const bool came =
      poll_flags("the attention workers' tokens", [&] { return records.are_ready(0, sessions, batch); });
  const int64_t count = came ? sessions : 0;
  TakenRecords taken{at::arange(count, at::kInt), records.words.new_full({count}, batch),
                     records.words.new_empty({count, context.slots()})};
  for (int64_t session = 0; session < count; ++session)
    records.take(session, batch, taken.experts[session], INT32_MAX);
  context.polling_index = (batch + 1) % context.micro_batch_num;
  return taken;
}

void batch_tokens(const NpuFfnWorkerBatching& a, Results out) {
  const ContextMemory memory(a.schedule_context);
  const Context& context = memory.context;
  const int64_t width = out[0].size(1) * out[0].element_size(), slot = context.attn_to_ffn_token_size;
  const bool has_scales = out[0].scalar_type() == at::kChar;
  ANYPU_EXPECT_VALUE(context.slots() > 0 && width + (has_scales ? 4 : 0) <= slot,
                     "a token does not fit the context's slots of ", slot, " bytes");
  const TakenRecords taken =
      a.need_schedule == 1 ? take_from_all_sessions(memory) : taken_by_scheduler(memory);
  const auto [experts, all_places] = taken.experts.flatten().sort(/*stable=*/std::optional(true), 0);
  const int64_t count = experts.lt(kFirstInvalidExpert).sum().item<int64_t>();
  const auto [present, inverse, sizes] = at::unique_consecutive(experts.narrow(0, 0, count), false, true);
  ANYPU_EXPECT_VALUE(count <= out[0].size(0) && present.numel() <= a.expert_num, count, " tokens came for ",
                     present.numel(), " experts, which is more than max_out_shape and expert_num allow");

  const Tensor places = all_places.narrow(0, 0, count), record = places.floor_divide(context.slots());
  const Tensor sessions = taken.sessions.take(record), batches = taken.batches.take(record);
  const Tensor own = places.remainder(context.slots());
  const int64_t records = int64_t{context.session_num} * context.micro_batch_num;
  const Tensor slots =
      memory.view("token_data_buf", context.ffn_data, {records * context.slots(), slot}, at::kByte)
          .index_select(
              0,
              (sessions.to(at::kLong) * int64_t{context.micro_batch_num} + batches) * context.slots() + own);
  const auto field = [&](int64_t start, int64_t bytes, at::ScalarType dtype) {
    return slots.new_empty({count, bytes}).copy_(slots.narrow(1, start, bytes)).view(dtype);
  };
  const int64_t choices = context.selected_expert_num;
  const Tensors values{field(0, width, out[0].scalar_type()),
                       at::stack({present.to(at::kLong), sizes}, 1),
                       sessions,
                       batches,
                       own.floor_divide(choices),
                       own.remainder(choices),
                       has_scales ? field(width, 4, at::kFloat).flatten() : own.narrow(0, 0, 0),
                       own.new_full({1}, count)};
  for (size_t i = 0; i < values.size(); ++i) out[i].zero_().narrow(0, 0, values[i].size(0)).copy_(values[i]);
}

const Define<NpuFfnWorkerBatching> kBatchTokens({
    .contract = "schedule_context: int8[bytes], token_dtype = 0|1|2, need_schedule = 0|1",
    .prepare = [](const auto& a) -> Outputs {
      const std::vector<int64_t>& shape = a.max_out_shape;
      ANYPU_EXPECT(shape.size() == 4 && std::ranges::min(shape) > 0 && a.expert_num > 0,
                   "expert_num and the four sizes of max_out_shape must be positive");
      ANYPU_EXPECT(a.layer_num >= 0 && a.layer_num <= a.expert_num, "layer_num must be from 0 to expert_num");
      admit_context(a.schedule_context);
      const int64_t rows = shape[0] * shape[1] * shape[2];
      const Output list = Output::tensor({rows}, at::kInt);
      return {
          Output::tensor({rows, shape[3]}, std::array{at::kHalf, at::kBFloat16, at::kChar}[a.token_dtype]),
          Output::tensor({a.expert_num, 2}, at::kLong),
          list,
          list,
          list,
          list,
          Output::tensor({rows}, at::kFloat),
          Output::tensor({1}, at::kLong)};
    },
    .compute = batch_tokens,
});

}  // namespace
}  // namespace anypu::vendor_ops::afd
