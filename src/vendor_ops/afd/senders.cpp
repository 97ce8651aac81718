// Writes tokens into the windows of other ranks, and then the flags that their schedulers wait for.

#include <map>

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include "distributed/windows.h"
#include "vendor_ops/afd/context.h"
#include "vendor_ops/afd/polling.h"
#include "vendor_ops/afd/schemas.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/framework/group.h"

namespace anypu::vendor_ops::afd {
namespace {

constexpr int64_t kDynamicQuantization = 2;
// A token's scale follows it at the next multiple of this many bytes.
constexpr int64_t kScaleAlignment = 32;

// A rank's flags, and behind them its slots.
struct Window {
  Window(const distributed::Windows& windows, int64_t rank, c10::IntArrayRef info_shape,
         c10::IntArrayRef data_shape, at::ScalarType dtype) {
    const auto found = windows.by_rank.find(static_cast<int>(rank));
    ANYPU_EXPECT_VALUE(found != windows.by_rank.end(), "rank ", rank,
                       " is not among the peers given to _window_register_and_exchange");
    const uint64_t offset = aligned_area(sizeof(int32_t) * c10::multiply_integers(info_shape));
    const uint64_t needed = offset + c10::elementSize(dtype) * c10::multiply_integers(data_shape);
    ANYPU_EXPECT_VALUE(needed <= found->second.nbytes(), "these shapes need a window of ", needed,
                       " bytes, but that of rank ", rank, " has ", found->second.nbytes());
    auto* const start = static_cast<char*>(const_cast<void*>(found->second.data()));
    info = at::from_blob(start, info_shape, at::kInt);
    data = at::from_blob(start + offset, data_shape, dtype);
  }

  Tensor info, data;
};

void expect_windows(const auto& a) {
  ANYPU_EXPECT_SUPPORTED(!is_abstract(a.x), "a compiled graph would drop this call, so keep it outside");
  const auto windows = distributed::windows_of(std::string(a.group));
  ANYPU_EXPECT_SUPPORTED(windows != nullptr,
                         "the group has no window. Call its back end's _window_register_and_exchange first");
  ANYPU_EXPECT(a.world_size == windows->ranks, "world_size is ", a.world_size, ", but the group has ",
               windows->ranks, " ranks");
}

std::shared_ptr<const distributed::Windows> current_windows(std::string_view group) {
  auto windows = distributed::windows_of(std::string(group));
  ANYPU_EXPECT_VALUE(windows != nullptr, "the group has been destroyed");
  return windows;
}

void expect_index(const char* name, int64_t index, int64_t count) {
  ANYPU_EXPECT_VALUE(index >= 0 && index < count, name, " holds ", index, ", but must be below ", count);
}

int64_t slot_scale_offset(int64_t width) {
  return (width + kScaleAlignment - 1) / kScaleAlignment * kScaleAlignment;
}

void check_tokens_for_ffn(const NpuAttentionToFfn& a, Sizes& sizes) {
  expect_windows(a);
  const std::vector<int64_t>& data = a.ffn_token_data_shape;
  ANYPU_EXPECT(a.moe_expert_num > 0 && sizes["experts"] >= a.moe_expert_num, "expert_rank_table has ",
               sizes["experts"], " experts, but moe_expert_num is ", a.moe_expert_num);
  const int64_t tokens = a.x.size(1), width = a.x.size(2);
  const int64_t copies = a.expert_ids.size(2) + a.expert_rank_table.size(1) - a.moe_expert_num;
  const int64_t slot = a.quant_mode == kDynamicQuantization ? slot_scale_offset(width) + 4 : width;
  ANYPU_EXPECT(data.size() == 5 && data[0] > 0 && data[1] > 0 && data[2] == tokens && data[3] == copies &&
                   data[4] >= slot,
               "ffn_token_data_shape must be [sessions, micro batches, ", tokens, ", ", copies, ", at least ",
               slot, "], but is ", data);
  const std::vector<int64_t> info{data[0], data[1], kRecordHead + tokens * copies},
      own{data[1], tokens, copies};
  ANYPU_EXPECT(a.ffn_token_info_table_shape == info && a.attn_token_info_table_shape == own,
               "ffn_token_info_table_shape must be ", info, ", and attn_token_info_table_shape ", own);
  ANYPU_EXPECT(a.quant_mode == kDynamicQuantization || !a.scales.defined(), "scales needs quant_mode=2");
}

// The rank that serves the expert for this session, and the expert's number there.
std::pair<int64_t, int64_t> deployment_of(const Tensor& row, int64_t session) {
  const std::vector<int64_t> entries = integers_in(row);
  ANYPU_EXPECT_VALUE(entries[0] > 0 && 2 * entries[0] < std::ssize(entries), "a row of expert_rank_table is ",
                     entries, ", but must be a count and then that many pairs of a rank and its own expert");
  const int64_t pair = 1 + 2 * (session % entries[0]);
  return {entries[pair], entries[pair + 1]};
}

void write_token(const NpuAttentionToFfn& a, const Tensor& slot, const Tensor& token, int64_t expert) {
  const Tensor values = slot.narrow(0, 0, token.size(0));
  if (a.quant_mode != kDynamicQuantization) return void(values.copy_(token));
  const Tensor smooth = a.scales.defined() ? as_float(token) * a.scales[0][expert] : as_float(token);
  const auto [codes, scale] = quantization::by_rows(smooth.unsqueeze(0), *find_dtype("int8"));
  values.copy_(codes[0]);
  slot.narrow(0, slot_scale_offset(token.size(0)), 4).copy_(scale.reshape({1}).view(at::kChar));
}

void send_to_ffn(const NpuAttentionToFfn& a, Results /*out*/) {
  const auto windows = current_windows(a.group);
  const std::vector<int64_t>& shape = a.ffn_token_data_shape;
  const int64_t session = a.session_id.item<int64_t>(), batch = a.micro_batch_id.item<int64_t>();
  const int64_t layer = a.layer_id.item<int64_t>(), choices = a.expert_ids.size(2), copies = shape[3];
  expect_index("session_id", session, shape[0]);
  expect_index("micro_batch_id", batch, shape[1]);
  expect_index("layer_id", layer, a.expert_rank_table.size(0));

  // A record is free once the rank's scheduler has taken the one before.
  std::map<int64_t, Window> targets;
  const auto window_of = [&](int64_t rank) -> const Window* {
    const at::ScalarType dtype = a.quant_mode == kDynamicQuantization ? at::kChar : a.x.scalar_type();
    const auto [place, is_new] =
        targets.try_emplace(rank, *windows, rank, a.ffn_token_info_table_shape, shape, dtype);
    int32_t& flag = *place->second.info[session][batch].data_ptr<int32_t>();
    const auto is_free = [&] {
      const bool is_gone = a.call.group->engine->group().is_gone(static_cast<int>(rank));
      if (load_flag(flag) != kReady) return true;
      ANYPU_EXPECT_VALUE(!is_gone, "rank ", rank, " has exited without taking the last tokens");
      return false;
    };
    return !is_new || poll_flags("an FFN rank to take the last tokens", is_free) ? &place->second : nullptr;
  };
  const int64_t active = a.active_mask.defined() ? a.active_mask.sum().item<int64_t>() : a.x.size(1);
  const std::vector<int64_t> chosen = integers_in(a.expert_ids);
  for (int64_t place = 0; place < active * copies; ++place) {
    const int64_t token = place / copies, copy = place % copies;
    const int64_t expert =
        copy < choices ? chosen[token * choices + copy] : a.moe_expert_num + copy - choices;
    expect_index("expert_ids", expert, a.expert_rank_table.size(1));
    const auto [rank, own_expert] = deployment_of(a.expert_rank_table[layer][expert], session);
    const Window* window = window_of(rank);
    if (window == nullptr) return;
    write_token(a, window->data[session][batch][token][copy], a.x[0][token], expert);
    window->info[session][batch][kRecordHead + place].fill_(own_expert);
  }
  for (int64_t ffn = 0; a.sync_flag == 0 && ffn < a.world_size - shape[0]; ++ffn) {
    if (window_of(a.ffn_start_rank_id + ffn) == nullptr) return;
  }
  for (const auto& [rank, window] : targets) {
    int32_t* const record = window.info[session][batch].data_ptr<int32_t>();
    record[1] = static_cast<int32_t>(layer);
    store_flag(record[0], kReady);
  }
  // No expert answers for the tokens that were left out.
  if (active < a.x.size(1))
    Window(*windows, windows->rank, a.attn_token_info_table_shape, {0}, at::kChar)
        .info[batch]
        .slice(0, active)
        .fill_(kReady);
}

const Define<NpuAttentionToFfn> kSendToFfn({
    .contract = R"(x: float16|bfloat16[1, tokens, width], session_id: int32[1], micro_batch_id: int32[1],
                   layer_id: int32[1], expert_ids: int32[1, tokens, choices],
                   expert_rank_table: int32[layers, experts, entries], scales: float32[layers, experts, width],
                   active_mask: bool[1, tokens], quant_mode = 0|2, sync_flag = 0|1)",
    .check = check_tokens_for_ffn,
    .compute = send_to_ffn,
});

void send_to_attention(const NpuFfnToAttention& a, Results /*out*/) {
  const auto windows = current_windows(a.group);
  const int64_t count = a.actual_token_num.item<int64_t>();
  expect_index("actual_token_num", count, a.x.size(0) + 1);
  const std::vector<int64_t> sessions = integers_in(a.session_ids), batches = integers_in(a.micro_batch_ids);
  const std::vector<int64_t> tokens = integers_in(a.token_ids), copies = integers_in(a.expert_offsets);
  const std::vector<int64_t> ranks =
      a.attn_rank_table.defined() ? integers_in(a.attn_rank_table) : std::vector<int64_t>();
  const std::vector<int64_t>& shape = a.token_data_shape;
  for (int64_t row = 0; row < count; ++row) {
    expect_index("session_ids", sessions[row],
                 a.attn_rank_table.defined() ? std::ssize(ranks) : a.world_size);
    expect_index("micro_batch_ids", batches[row], shape[0]);
    expect_index("token_ids", tokens[row], shape[1]);
    expect_index("expert_offsets", copies[row], shape[2]);
    const Window window(*windows, ranks.empty() ? sessions[row] : ranks[sessions[row]],
                        a.token_info_table_shape, shape, a.x.scalar_type());
    window.data[batches[row]][tokens[row]][copies[row]].narrow(0, 0, a.x.size(1)).copy_(a.x[row]);
    store_flag(*window.info[batches[row]][tokens[row]][copies[row]].data_ptr<int32_t>(), kReady);
  }
}

const Define<NpuFfnToAttention> kSendToAttention({
    .contract = R"(x: float16|bfloat16[rows, width], session_ids: int32[rows], micro_batch_ids: int32[rows],
                   token_ids: int32[rows], expert_offsets: int32[rows], actual_token_num: int64[1],
                   attn_rank_table: int32[sessions])",
    .check =
        [](const auto& a, Sizes&) {
          expect_windows(a);
          const std::vector<int64_t>& data = a.token_data_shape;
          ANYPU_EXPECT(data.size() == 4 && std::ranges::min(data) > 0 && data[3] >= a.x.size(1) &&
                           c10::IntArrayRef(data).slice(0, 3) == a.token_info_table_shape,
                       "token_data_shape must be token_info_table_shape and then at least ", a.x.size(1),
                       ", but they are ", data, " and ", a.token_info_table_shape);
        },
    .compute = send_to_attention,
});

}  // namespace
}  // namespace anypu::vendor_ops::afd
