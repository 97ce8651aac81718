// Holds a call to its contract, and words the refusals.

#include <algorithm>
#include <set>

#include <ATen/ExpandUtils.h>
#include <c10/core/WrapDimMinimal.h>

#include "vendor_ops/framework/contract.h"

namespace anypu::vendor_ops {
namespace {

// "a, b or c"
std::string one_of(const std::vector<std::string>& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    text += (i == 0 ? "" : i + 1 == names.size() ? " or " : ", ") + names[i];
  }
  return text;
}

std::string shown(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().defined() ? "a tensor" : "None";
  return value.isString() ? "'" + value.toStringRef() + "'" : c10::str(value);
}

bool is_absent(const c10::IValue& value) {
  return value.isNone() || (value.isTensor() && !value.toTensor().defined()) ||
         (value.isList() && value.toListRef().empty());
}

[[noreturn]] void refuse_choice(const Call& call, const Choice& choice) {
  const std::string& name = call.overload->name_of(choice.argument);
  ANYPU_EXPECT(!choice.given, name, " is required");
  std::vector<std::string> values;
  for (const c10::IValue& value : choice.values) values.push_back(shown(value));
  refuse(ErrorCode::kParam,
         c10::str(name, " must be ", one_of(values), ", but is ", shown(call.arguments[choice.argument])));
}

const Form& choose_form(const Call& call, const Contract& contract) {
  const auto holds = [&](const Choice& choice) { return choice.holds(call); };
  for (const Form& form : contract.forms) {
    if (std::ranges::all_of(form.conditions, holds)) return form;
  }
  // The last form's objection, with the values that the other forms would take.
  Choice all{std::ranges::find_if_not(contract.forms.back().conditions, holds)->argument};
  for (const Form& form : contract.forms) {
    for (const Choice& choice : form.conditions) {
      if (choice.argument != all.argument || choice.holds(call)) continue;
      all.given |= choice.given;
      all.values.insert(all.values.end(), choice.values.begin(), choice.values.end());
    }
  }
  refuse_choice(call, all);
}

void check_options(const Call& call, const Form& form) {
  for (const auto& [argument, why] : form.unsupported) {
    const c10::IValue& value = call.arguments[argument];
    const c10::Argument& declared = call.overload->schema.arguments()[argument];
    ANYPU_EXPECT_SUPPORTED(is_absent(value) || (!value.isTensor() && value == declared.default_value()),
                           declared.name(), " is not supported",
                           value.isTensor() ? "" : " but for its default", ": ", why);
  }
  for (const Choice& choice : form.choices) {
    if (!choice.holds(call)) refuse_choice(call, choice);
  }
}

// `code` is the vendor's or PyTorch's.
void check_dtype(const Call& call, const Pattern& pattern, int64_t code) {
  if (pattern.dtypes.empty() && pattern.dtype_from == kNoArgument) return;
  for (const Dtype* wanted : pattern.dtypes) {
    if (code == wanted->code || (!wanted->is_packed() && code == static_cast<int64_t>(wanted->torch))) return;
  }
  const auto name_of = [](int64_t some) {
    if (const Dtype* dtype = find_dtype(some)) return std::string(dtype->name);
    const bool is_torch = some >= 0 && some < static_cast<int64_t>(at::ScalarType::Undefined);
    return is_torch ? c10::str(static_cast<at::ScalarType>(some)) : c10::str(some);
  };
  std::vector<std::string> names;
  if (pattern.dtype_from != kNoArgument) {
    const std::string& other = call.overload->name_of(pattern.dtype_from);
    const c10::IValue& model = call.arguments[pattern.dtype_from];
    ANYPU_EXPECT(!is_absent(model), call.overload->name_of(pattern.argument), " needs ", other);
    const auto same = static_cast<int64_t>(model.isInt() ? torch_dtype(model.toInt(), other)
                                                         : first_tensor(model).scalar_type());
    if (code == same) return;
    names.push_back(c10::str(name_of(same), " like ", other));
  }
  for (const Dtype* wanted : pattern.dtypes) names.emplace_back(wanted->name);
  refuse(ErrorCode::kType, c10::str(call.overload->name_of(pattern.argument), " must be ", one_of(names),
                                    ", but is ", name_of(code)));
}

// Walks along one tensor's dimensions, and settles the labels that it meets first.
class ShapeMatcher {
 public:
  ShapeMatcher(const Call& call, const Pattern& pattern, Sizes& sizes, c10::SymIntArrayRef shape,
               int64_t packing)
      : call_(call), pattern_(pattern), sizes_(sizes), shape_(shape), packing_(packing) {}

  void check() {
    const std::vector<Dimension>& dimensions = *pattern_.shape;
    for (auto next = dimensions.begin(); next != dimensions.end(); ++next) {
      const int64_t count = count_for(*next, {next + 1, dimensions.end()});
      if (count < next->least || place_ + count > rank() || !fits(*next, count)) fail();
      place_ += count;
    }
    if (place_ != rank()) fail();
  }

 private:
  using Kind = Dimension::Kind;

  int64_t rank() const { return std::ssize(shape_); }
  const char* name() const { return call_.overload->name_of(pattern_.argument).c_str(); }

  int64_t place_of(const Dimension& dimension) const {
    return c10::maybe_wrap_dim(call_.arguments[dimension.placed_by].toInt(), rank(), /*wrap_scalar=*/false);
  }

  std::optional<int64_t> known_count(const Dimension& dimension) const {
    if (dimension.kind == Kind::kOne) return 1;
    const Sizes::Binding& binding = sizes_.at(dimension.labels[0]);
    if (dimension.kind == Kind::kBroadcast || binding.source == nullptr) return std::nullopt;
    return std::ssize(binding.dims);
  }

  // A run of unknown length takes what the following ones leave.
  int64_t count_for(const Dimension& dimension, std::span<const Dimension> following) const {
    if (const auto known = known_count(dimension)) return *known;
    int64_t others = 0;
    for (const Dimension& next : following) {
      if (next.placed_by != kNoArgument) return place_of(next) - place_ - others;
      const auto known = known_count(next);
      TORCH_INTERNAL_ASSERT(known, pattern_.shape_text, " has two runs of unknown length");
      others += *known;
    }
    return rank() - place_ - others;
  }

  bool fits(const Dimension& dimension, int64_t count) {
    if (dimension.kind == Kind::kOne) {
      return fits_product(dimension, place_ + 1 == rank() ? shape_[place_] * packing_ : shape_[place_]);
    }
    const c10::SymIntArrayRef dims = shape_.slice(place_, count);
    Sizes::Binding& binding = sizes_.at(dimension.labels[0]);
    if (dimension.kind == Kind::kBroadcast) return at::is_expandable_to(dims, binding.dims);
    if (dimension.kind == Kind::kOnes)
      return std::ranges::all_of(dims, [](const auto& size) { return size == 1; });
    if (binding.source != nullptr) return dims == binding.dims;
    binding = {name(), c10::multiply_integers(dims), dims};
    return true;
  }

  bool fits_product(const Dimension& dimension, const c10::SymInt& size) {
    c10::SymInt known = dimension.factor;
    Sizes::Binding* open = nullptr;
    for (const int label : dimension.labels) {
      Sizes::Binding& binding = sizes_.at(label);
      TORCH_INTERNAL_ASSERT(binding.source || !open, pattern_.shape_text, " has a product of two unknowns");
      if (binding.source == nullptr) open = &binding;
      if (binding.source != nullptr) known *= binding.size;
    }
    if (open == nullptr) return size == known;
    if (known == 0 ? size != 0 : size % known != 0) return false;
    *open = {name(), known == 0 ? known : size / known};
    return true;
  }

  [[noreturn]] void fail() const {
    std::string settled;
    std::set<int> said;
    for (const Dimension& dimension : *pattern_.shape) {
      if (dimension.placed_by != kNoArgument) {
        settled += c10::str(", ", call_.overload->name_of(dimension.placed_by), " = ",
                            call_.arguments[dimension.placed_by]);
      }
      for (const int label : dimension.labels) {
        const Sizes::Binding& binding = sizes_.at(label);
        if (binding.source == nullptr || binding.source == name() || !said.insert(label).second) continue;
        const std::string& word = call_.overload->contract().labels[label];
        settled += c10::str(", ", word, " = ",
                            dimension.kind == Kind::kOne ? c10::str(binding.size) : c10::str(binding.dims),
                            word == binding.source ? "" : c10::str(" (from ", binding.source, ")"));
      }
    }
    refuse(ErrorCode::kParam,
           c10::str(name(), " must have the shape ", pattern_.shape_text,
                    settled.empty() ? "" : " with" + settled.substr(1), ", but has ", shape_));
  }

  const Call& call_;
  const Pattern& pattern_;
  Sizes& sizes_;
  c10::SymIntArrayRef shape_;
  int64_t packing_;
  int64_t place_ = 0;
};

void check_tensor(const Call& call, const Pattern& pattern, const Tensor& tensor, Sizes& sizes) {
  auto code = static_cast<int64_t>(tensor.scalar_type());
  int64_t packing = 1;
  if (pattern.carries != kNoArgument && !call.arguments[pattern.carries].isNone()) {
    code = call.arguments[pattern.carries].toInt();
    const std::string& said_by = call.overload->name_of(pattern.carries);
    const Dtype* dtype = find_dtype(code);
    const bool packed = dtype != nullptr && dtype->is_packed();
    const at::ScalarType stored = packed ? dtype->packed_in : torch_dtype(code, said_by);
    ANYPU_EXPECT_OR(kType, tensor.scalar_type() == stored, said_by, " says that ",
                    call.overload->name_of(pattern.argument), " is a tensor of ", stored,
                    ", but it is one of ", tensor.scalar_type());
    if (packed) packing = dtype->per_element();
  }
  check_dtype(call, pattern, code);
  if (pattern.shape) ShapeMatcher(call, pattern, sizes, tensor.sym_sizes(), packing).check();
}

}  // namespace

bool Choice::holds(const Call& call) const {
  const c10::IValue& actual = call.arguments[argument];
  if (is_absent(actual)) return std::ranges::any_of(values, &c10::IValue::isNone);
  return given || (!actual.isTensor() && std::ranges::find(values, actual) != values.end());
}

int Sizes::index_of(std::string_view label) const {
  const auto found = std::ranges::find(labels_, label);
  TORCH_INTERNAL_ASSERT(found != labels_.end(), "the contract has no label ", label);
  return static_cast<int>(found - labels_.begin());
}

const c10::SymInt& Sizes::operator[](std::string_view label) const { return at(index_of(label)).size; }

void Sizes::set(std::string_view label, c10::SymInt size) { at(index_of(label)) = {"", std::move(size)}; }

Tensor first_tensor(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor();
  return value.isTensorList() && !value.toListRef().empty() ? value.toListRef()[0].toTensor() : Tensor();
}

const Form& match(const Call& call, Sizes& sizes) {
  const Contract& contract = call.overload->contract();
  const Form& form = choose_form(call, contract);
  check_options(call, form);
  for (const auto& [label, argument] : contract.given_sizes) {
    const c10::SymInt size = call.arguments[argument].toSymInt();
    ANYPU_EXPECT(size >= 0, contract.labels[label], " must not be negative, but is ", size);
    sizes.at(label) = {contract.labels[label].c_str(), size};
  }
  for (const Pattern& pattern : form.arguments) {
    const c10::IValue& value = call.arguments[pattern.argument];
    if (is_absent(value)) continue;
    if (value.isInt()) {
      check_dtype(call, pattern, value.toInt());
    } else if (value.isTensor()) {
      check_tensor(call, pattern, value.toTensor(), sizes);
    } else {
      for (const c10::IValue& member : value.toListRef())
        check_tensor(call, pattern, member.toTensor(), sizes);
    }
  }
  return form;
}

}  // namespace anypu::vendor_ops
