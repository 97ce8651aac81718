// What a contract says of a call that keeps it: the results, and the ways to split it.

#include <algorithm>

#include "vendor_ops/framework/contract.h"

namespace anypu::vendor_ops {
namespace {

using DimensionKind = Dimension::Kind;

const Sizes::Binding& settled(const Call& call, const Sizes& sizes, int label) {
  TORCH_INTERNAL_ASSERT(sizes.at(label).source, "nothing gives ", call.overload->contract().labels[label]);
  return sizes.at(label);
}

c10::SymDimVector shape_by(const Pattern& pattern, const Call& call, const Sizes& sizes) {
  if (pattern.shape_from != kNoArgument) {
    return c10::SymDimVector(first_tensor(call.arguments[pattern.shape_from]).sym_sizes());
  }
  c10::SymDimVector shape;
  for (const Dimension& dimension : *pattern.shape) {
    if (dimension.kind == DimensionKind::kOne) {
      c10::SymInt& size = shape.emplace_back(dimension.factor);
      for (const int label : dimension.labels) size *= settled(call, sizes, label).size;
      continue;
    }
    for (const c10::SymInt& size : settled(call, sizes, dimension.labels[0]).dims) {
      shape.push_back(dimension.kind == DimensionKind::kOnes ? c10::SymInt(1) : size);
    }
  }
  return shape;
}

Output output_by(const Pattern& pattern, const Call& call, const Sizes& sizes) {
  Output output{.shape = shape_by(pattern, call, sizes)};
  const Dtype* dtype = pattern.dtypes.empty() ? nullptr : pattern.dtypes[0];
  if (dtype == nullptr) {
    const c10::IValue& model = call.arguments[pattern.dtype_from];
    if (model.isInt()) dtype = find_dtype(model.toInt());
    if (dtype == nullptr || !dtype->is_packed()) {
      output.dtype = model.isInt() ? torch_dtype(model.toInt(), call.overload->name_of(pattern.dtype_from))
                                   : first_tensor(model).scalar_type();
      return output;
    }
  }
  output.dtype = dtype->stored();
  if (const int64_t packing = dtype->per_element(); packing > 1) {
    ANYPU_EXPECT(!output.shape.empty() && output.shape.back() % packing == 0, "a result of ", dtype->name,
                 " needs a last dimension that is a multiple of ", packing, ", but has the shape ",
                 c10::SymIntArrayRef(output.shape));
    output.shape.back() = output.shape.back() / packing;
  }
  return output;
}

// One dimension that may be split: a label, and which of its dimensions, counted from the last.
struct Axis {
  int label;
  int64_t from_last;
};

// Where the axis lies in a tensor of this pattern and shape.
int64_t place_in(const Pattern& pattern, c10::SymIntArrayRef shape, Axis axis, const Sizes& sizes) {
  if (!pattern.shape) return Split::kReplicated;
  int64_t end = std::ssize(shape);
  for (auto dimension = pattern.shape->rbegin(); dimension != pattern.shape->rend(); ++dimension) {
    const bool has_label = std::ranges::count(dimension->labels, axis.label) > 0;
    if (dimension->kind == DimensionKind::kOne) {
      TORCH_INTERNAL_ASSERT(!has_label || (dimension->labels.size() == 1 && dimension->factor == 1),
                            "a factor of a product cannot be split");
      if (has_label) return end - 1;
      --end;
      continue;
    }
    const int64_t place = end - 1 - axis.from_last;
    if (has_label && dimension->kind == DimensionKind::kGroup) return place;
    if (has_label && dimension->kind == DimensionKind::kBroadcast && place >= 0 && shape[place] != 1)
      return place;
    end -= std::ssize(sizes.at(dimension->labels[0]).dims);
  }
  return Split::kReplicated;
}

bool is_run(const Form& form, int label) {
  return std::ranges::any_of(form.arguments, [&](const Pattern& pattern) {
    return pattern.shape && std::ranges::any_of(*pattern.shape, [&](const Dimension& dimension) {
             return dimension.kind == DimensionKind::kGroup && dimension.labels[0] == label;
           });
  });
}

Split split_along(Axis axis, const Form& form, const Call& call, const Sizes& sizes, const Outputs& outputs) {
  Split split;
  for (const Pattern& pattern : form.arguments) {
    const Tensor tensor = first_tensor(call.arguments[pattern.argument]);
    const int64_t place =
        tensor.defined() ? place_in(pattern, tensor.sym_sizes(), axis, sizes) : Split::kReplicated;
    if (place != Split::kReplicated)
      split.arguments.emplace_back(call.overload->name_of(pattern.argument), place);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int64_t place = place_in(form.results[i], outputs[i].shape, axis, sizes);
    const bool sums = at::isFloatingType(outputs[i].dtype) && c10::multiply_integers(outputs[i].shape) != 0;
    split.results.push_back(place == Split::kReplicated && sums ? Split::kPartial : place);
  }
  return split;
}

}  // namespace

Outputs outputs_by(const Form& form, const Call& call, const Sizes& sizes) {
  Outputs outputs;
  outputs.reserve(form.results.size());
  for (const Pattern& pattern : form.results) outputs.push_back(output_by(pattern, call, sizes));
  return outputs;
}

Splits splits_by(const Form& form, const Call& call, const Sizes& sizes, const Outputs& outputs) {
  Splits splits;
  for (const int label : form.split) {
    for (int64_t dim = is_run(form, label) ? std::ssize(sizes.at(label).dims) : 1; dim-- > 0;) {
      splits.push_back(split_along({label, dim}, form, call, sizes, outputs));
    }
  }
  return splits;
}

}  // namespace anypu::vendor_ops
