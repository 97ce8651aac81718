#include "npu/dry/footprint.h"

#include <algorithm>

#include <ATen/ops/arange.h>

#include "npu/findings/source_line.h"

namespace anypu::npu {
namespace {

// A loss, a norm or an overflow flag has fewer, even one for each of a model's layers.
constexpr int64_t kMostDecidingElements = 256;

bool is_index_type(at::ScalarType dtype) {
  return dtype == at::kLong || dtype == at::kInt || dtype == at::kBool;
}

// The narrower floating types have few kernels, and are treated as bytes.
bool has_fractions(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kDouble ||
         dtype == at::kComplexFloat || dtype == at::kComplexDouble;
}

TensorLayout layout_of(const Access& access) {
  const at::ScalarType dtype = access.dtype;
  if (c10::elementSize(dtype) != access.item_size)
    return TensorLayout::contiguous({static_cast<int64_t>(access.item_size)}, at::kByte);
  return {dtype, c10::DimVector(access.sizes), c10::DimVector(access.strides)};
}

}  // namespace

bool can_hold_values(at::ScalarType dtype, size_t bytes) {
  return bytes <= (is_index_type(dtype) ? runtime::kMostIndexBytes : runtime::kMostValueBytes);
}

at::Scalar made_up_value(at::ScalarType dtype) {
  if (dtype == at::kBool) return false;
  return at::isIntegralType(dtype, /*includeBool=*/false) ? at::Scalar(0) : at::Scalar(1.0);
}

at::Tensor Footprint::Part::tensor() const {
  return tensor_over(borrow_storage(first, bytes, c10::kCPU), layout, 0);
}

Certainty Footprint::Part::certainty() const {
  if (!holds_values) return Certainty::kUnknown;
  if (allocation == nullptr) return Certainty::kKnown;
  const size_t offset = first - allocation->origin.address;
  return allocation->certainty(offset, offset + bytes);
}

bool Footprint::Part::note_write(Certainty certainty) const {
  if (allocation == nullptr) return false;
  const size_t offset = first - allocation->origin.address;
  return allocation->note_write(offset, offset + bytes,
                                layout.numel() * c10::elementSize(layout.dtype) == bytes, certainty);
}

void Footprint::Part::make_up() const {
  const size_t item = c10::elementSize(layout.dtype);
  if (has_fractions(layout.dtype)) {
    tensor().fill_(1);
  } else if (allocation != nullptr && bytes > runtime::kMostValueBytes && layout.numel() * item == bytes) {
    runtime::zero_lazily(first, bytes);
  } else {
    tensor().unsqueeze(-1).view(at::kByte).zero_();
  }
}

Footprint::Footprint(const char* name, c10::ArrayRef<Access> accesses, bool host_reads) : name_(name) {
  for (const Access& access : accesses) {
    TensorLayout layout = layout_of(access);
    const size_t bytes = layout.span_bytes();
    if (bytes == 0) continue;
    auto allocation = runtime::Ledger::of_process().use(access.first, is_index_type(layout.dtype));
    // An expanded tensor costs a kernel as much as its elements would.
    const bool is_cheap = can_hold_values(layout.dtype, layout.numel() * c10::elementSize(layout.dtype));
    const bool holds = is_cheap && (allocation == nullptr || allocation->holds_values);
    host_reads |= allocation == nullptr && access.writes();
    holds_values_ &= holds;
    parts_.push_back({std::move(allocation), static_cast<char*>(const_cast<void*>(access.first)),
                      std::move(layout), bytes, access.mode, holds});
  }
  if (host_reads) line_ = current_source_line().text;
}

Certainty Footprint::certainty_where(bool (*counts)(at::ScalarType)) const {
  Certainty last = Certainty::kKnown;
  for (const Part& part : parts_) {
    if (part.mode != Access::Mode::kWrite && counts(part.layout.dtype))
      last = std::max(last, part.certainty());
  }
  return last;
}

Certainty Footprint::certainty() const {
  return certainty_where([](at::ScalarType) { return true; });
}

Certainty Footprint::certainty_of_floats() const { return certainty_where(has_fractions); }

Certainty Footprint::certainty_of_masks() const {
  return certainty_where([](at::ScalarType dtype) { return dtype == at::kBool || dtype == at::kByte; });
}

bool Footprint::writes_only_bulk() const {
  int64_t elements = 0;
  for (const Part& part : parts_) {
    if (part.mode == Access::Mode::kRead) continue;
    if (!has_fractions(part.layout.dtype)) return false;
    elements += part.layout.numel();
  }
  return elements > kMostDecidingElements;
}

void Footprint::list_read() const {
  if (line_ != nullptr) runtime::Ledger::of_process().note_unknown_read(name_, line_);
}

void Footprint::note_computed(Certainty certainty) const {
  for (const Part& part : parts_) {
    if (part.mode == Access::Mode::kRead) continue;
    part.note_write(certainty);
    if (certainty == Certainty::kKnown || !has_fractions(part.layout.dtype) ||
        at::isComplexType(part.layout.dtype))
      continue;
    const KernelScope scope;
    part.tensor().nan_to_num_(1, 1, -1);
  }
  if (certainty != Certainty::kKnown) list_read();
}

void Footprint::make_up_results(bool keeps_all) const {
  for (const Part& part : parts_) {
    if (part.mode == Access::Mode::kRead || !part.holds_values) continue;
    const bool was_blank = part.note_write(Certainty::kUnknown);
    if (!was_blank && (keeps_all || part.mode == Access::Mode::kUpdate)) continue;
    const KernelScope scope;
    part.make_up();
  }
  list_read();
}

void Footprint::apply(const Guess& guess) const {
  const auto* const result = std::ranges::find_if(parts_, [](const Part& part) {
    return part.mode != Access::Mode::kRead && is_index_type(part.layout.dtype);
  });
  if (result == parts_.end() || !result->holds_values) return;
  const Part& target = *result;
  const KernelScope scope;
  if (guess.kind == Guess::Kind::kTrue) return void(target.tensor().fill_(true));

  const at::Tensor rows = guess.dim ? target.tensor().movedim(*guess.dim, -1) : target.tensor().unsqueeze(-1);
  const int64_t width = rows.size(-1), step = width == guess.choices ? 1 : width;
  const at::Tensor starts = at::arange(rows.numel() / width, at::kLong).mul_(step).unsqueeze(1);
  rows.copy_(starts.add(at::arange(width, at::kLong)).remainder_(guess.choices).view(rows.sizes()));
  target.note_write(Certainty::kEven);
}

void Footprint::derive_indices(const Guess& guess) const {
  const auto is_index = [](const Part& part) { return is_index_type(part.layout.dtype); };
  if (std::ranges::any_of(parts_, [&](const Part& part) { return is_index(part) && !part.holds_values; }))
    return;
  const Certainty certainty = certainty_where(is_index_type);
  if (certainty == Certainty::kUnknown) return;
  guess.write_indices();
  for (const Part& part : parts_) {
    if (is_index(part) && part.mode != Access::Mode::kRead) part.note_write(certainty);
  }
}

}  // namespace anypu::npu
