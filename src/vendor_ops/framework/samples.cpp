#include "vendor_ops/framework/samples.h"

#include <algorithm>

#include <ATen/ops/empty.h>

#include "vendor_ops/framework/contract.h"

namespace anypu::vendor_ops {
namespace {

Tensor abstract_tensor(c10::IntArrayRef shape, at::ScalarType dtype) {
  return at::empty(shape, at::device(at::kMeta).dtype(dtype));
}

class Sampler {
 public:
  Sampler(const Overload& overload, const Form& form, const std::map<std::string, int64_t>& sizes)
      : overload_(overload), form_(form), wanted_sizes_(sizes) {}

  Sample make() && {
    for (const auto& [label, argument] : overload_.contract().given_sizes) set(argument, dims_of(label)[0]);
    for (const Pattern& pattern : form_.arguments) add(pattern);
    for (const Choice& choice : form_.choices) add(choice, /*is_required=*/true);
    for (const Choice& choice : form_.conditions) add(choice, /*is_required=*/false);
    for (const auto& [argument, why] : form_.unsupported) {
      if (type_of(argument) == c10::TypeKind::TensorType) wrong(argument, abstract_tensor({2}, at::kFloat));
    }
    return std::move(sample_);
  }

 private:
  c10::TypeKind type_of(int argument) const {
    const c10::TypePtr& type = overload_.schema.arguments()[argument].type();
    return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0)->kind() : type->kind();
  }

  c10::IValue fitted(int argument, c10::IValue value) const {
    if (!value.isTensor() || type_of(argument) != c10::TypeKind::ListType) return value;
    return Tensors(argument == overload_.out ? overload_.returned.size() : 2, value.toTensor());
  }
  void set(int argument, c10::IValue value) {
    sample_.arguments[overload_.name_of(argument)] = fitted(argument, std::move(value));
  }
  void wrong(int argument, c10::IValue value) {
    sample_.mistakes.emplace_back(overload_.name_of(argument), fitted(argument, std::move(value)));
  }

  const c10::DimVector& dims_of(int label, int count = 1) {
    const auto [found, is_new] = dims_.try_emplace(label);
    const auto wanted = wanted_sizes_.find(overload_.contract().labels[label]);
    if (is_new && wanted != wanted_sizes_.end()) found->second = {wanted->second};
    while (is_new && wanted == wanted_sizes_.end() && count-- > 0) found->second.push_back(last_size_ += 2);
    return found->second;
  }

  void add(const Choice& choice, bool is_required) {
    if (!choice.given) set(choice.argument, choice.values[0]);
    if (!is_required) return;
    const c10::TypeKind type = type_of(choice.argument);
    if (choice.given) wrong(choice.argument, c10::IValue());
    if (!choice.given && type == c10::TypeKind::IntType) wrong(choice.argument, 77);
    if (!choice.given && type == c10::TypeKind::StringType) wrong(choice.argument, "another");
  }

  at::ScalarType dtype_for(const Pattern& pattern) const {
    if (pattern.dtype_from != kNoArgument) {
      return first_tensor(sample_.arguments.at(overload_.name_of(pattern.dtype_from))).scalar_type();
    }
    const bool takes_float = std::ranges::count(pattern.dtypes, at::kFloat, &Dtype::torch) > 0;
    return pattern.dtypes.empty() || takes_float ? at::kFloat : pattern.dtypes[0]->stored();
  }

  void add(const Pattern& pattern) {
    const int argument = pattern.argument;
    const bool any_dtype = pattern.dtypes.empty() && pattern.dtype_from == kNoArgument;
    if (type_of(argument) == c10::TypeKind::IntType) {
      const bool is_packed = !any_dtype && pattern.dtypes[0]->is_packed();
      set(argument, is_packed ? pattern.dtypes[0]->code : static_cast<int64_t>(dtype_for(pattern)));
      if (!any_dtype) wrong(argument, at::kComplexFloat);
      return;
    }
    const bool switched_off = std::ranges::any_of(
        form_.conditions, [&](const Choice& choice) { return choice.argument == argument && !choice.given; });
    if (switched_off) return;

    c10::DimVector shape, shared_places;
    bool fixed_rank = pattern.shape.has_value();
    for (const Dimension& dimension : pattern.shape.value_or(std::vector<Dimension>())) {
      const bool settled = std::ranges::all_of(dimension.labels, [&](int l) { return dims_.contains(l); });
      fixed_rank &= dimension.kind != Dimension::Kind::kBroadcast &&
                    (settled || dimension.kind == Dimension::Kind::kOne);
      if (dimension.placed_by != kNoArgument) set(dimension.placed_by, std::ssize(shape));
      append(dimension, shape);
      if (settled) shared_places.push_back(std::ssize(shape) - 1);
    }
    if (!pattern.shape) shape = {4, 8};
    const at::ScalarType dtype = dtype_for(pattern);
    set(argument, abstract_tensor(shape, dtype));

    if (!any_dtype) wrong(argument, abstract_tensor(shape, at::kComplexFloat));
    for (const int64_t place : shared_places) {
      c10::DimVector other = shape;
      ++other[place];
      wrong(argument, abstract_tensor(other, dtype));
    }
    if (fixed_rank) wrong(argument, abstract_tensor(shape, dtype).unsqueeze(0));
  }

  void append(const Dimension& dimension, c10::DimVector& shape) {
    if (dimension.kind == Dimension::Kind::kOne) {
      int64_t size = dimension.factor;
      for (const int label : dimension.labels) size *= c10::multiply_integers(dims_of(label));
      return shape.push_back(size);
    }
    const size_t first = shape.size();
    shape.append(dims_of(dimension.labels[0], 2));
    if (dimension.kind == Dimension::Kind::kBroadcast) shape[first] = 1;
    if (dimension.kind == Dimension::Kind::kOnes) std::fill(shape.begin() + first, shape.end(), 1);
  }

  const Overload& overload_;
  const Form& form_;
  const std::map<std::string, int64_t>& wanted_sizes_;
  std::map<int, c10::DimVector> dims_;
  int64_t last_size_ = 0;
  Sample sample_;
};

}  // namespace

std::vector<Sample> samples_of(const Overload& overload, const std::map<std::string, int64_t>& sizes) {
  std::vector<Sample> samples;
  for (const Form& form : overload.contract().forms) samples.push_back(Sampler(overload, form, sizes).make());
  return samples;
}

}  // namespace anypu::vendor_ops
