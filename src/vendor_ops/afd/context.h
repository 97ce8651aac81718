#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

// Attention-FFN disaggregation: attention runs on some devices and the experts on others. Peers write tokens
// and flags into a device's window, and a context of 1,024 bytes says where that is.
namespace anypu::vendor_ops::afd {

enum ScheduleMode : int32_t { kFfnSide, kAttentionSide };

inline constexpr int32_t kReady = 1;
// In a record of the FFN side, the flag and the layer come before the experts' ids.
inline constexpr int64_t kRecordHead = 2;
inline constexpr int64_t kAreaAlignment = 512;

constexpr uint64_t aligned_area(uint64_t bytes) {
  return (bytes + kAreaAlignment - 1) / kAreaAlignment * kAreaAlignment;
}

struct Area {
  uint64_t address = 0, bytes = 0;
};

// The vendor's layout, which programs may fill themselves.
struct Context {
  int64_t slots() const { return int64_t{micro_batch_size} * selected_expert_num; }

  uint32_t session_num, micro_batch_num, micro_batch_size, selected_expert_num, expert_num;
  uint32_t attn_to_ffn_token_size, ffn_to_attn_token_size;
  int32_t schedule_mode;

  alignas(128) int32_t run_flag;

  alignas(128) Area attention_info;
  Area attention_data;
  uint32_t micro_batch_id;

  alignas(128) Area ffn_info;
  Area ffn_data;
  uint64_t polling_index;

  // What the FFN scheduler has taken.
  alignas(128) Area layer_ids;
  Area session_ids, micro_batch_ids, expert_ids;
  uint32_t out_num;
};
inline constexpr int64_t kContextBytes = 1024;
static_assert(offsetof(Context, run_flag) == 128 && offsetof(Context, micro_batch_id) == 288 &&
              offsetof(Context, polling_index) == 416 && offsetof(Context, out_num) == 576);

// Other streams and other processes change flags at any time.
inline int32_t load_flag(int32_t& flag) { return std::atomic_ref(flag).load(std::memory_order_acquire); }
inline void store_flag(int32_t& flag, int32_t value) {
  std::atomic_ref(flag).store(value, std::memory_order_release);
}

}  // namespace anypu::vendor_ops::afd
