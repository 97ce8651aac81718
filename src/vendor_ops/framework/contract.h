#pragma once

#include "vendor_ops/framework/overload.h"

// Note [Contracts]
// A contract says once how an operator's shapes and dtypes belong together:
//
//   gamma: float[+width], input: float[*rows, *width], split(rows) -> like(input), float32[*rows,
//   ones(width)]
//
// Clauses are checked from left to right, and the first use of a label settles it.
//
//   x: float|int8[...]      A tensor, or each of a list. None passes. Without brackets any shape does.
//                           `float` is float16, bfloat16 or float32, and `index` is int32 or int64. `any` and
//                           the names in data/dtypes.tsv work too, and an argument's name means its dtype.
//   x: like(y)              The dtype and shape of y. `float32[shape(y)]` has only its shape
//   x: ... as code          If the argument `code` names a packed dtype, x carries that, and the shape is
//   that
//                           of the values
//   code: int8|int4         An argument that names a dtype
//   mode = 'a'|1|None       An option's values. `given` is anything but None
//   unsupported('why': a)   Arguments that must keep their defaults
//   split(a, b)             Labels along which DTensor may divide the call. A result that lacks the label is
//   a
//                           partial sum, unless it is empty or holds integers
//
// In brackets:
//
//   n, 2*n, n*m, 8          One dimension. A label that is the name of an integer argument has its value
//   n@dim                   The same, at the place that the argument `dim` gives
//   *rows, +rows            Any number of dimensions, or at least one. In a product, their product
//   ones(rows)              A 1 for each of them
//   broadcast(rows)         Dimensions that broadcast to them
//
// The results follow the arrow, and one of a packed dtype has the shape of its values. An operator with
// several forms goes on with `when mode = 'a' and x = given, MORE CLAUSES -> RESULTS` for each, or
// `otherwise`.
namespace anypu::vendor_ops {

struct Dimension {
  enum class Kind { kOne, kGroup, kOnes, kBroadcast };

  Kind kind = Kind::kOne;
  int64_t factor = 1;
  c10::SmallVector<int, 2> labels;
  int least = 0;
  int placed_by = kNoArgument;
};

// What one argument must be, or what one result is.
struct Pattern {
  int argument = kNoArgument;
  // With none of these and no `dtype_from`, any dtype.
  std::vector<const Dtype*> dtypes;
  int dtype_from = kNoArgument;
  std::optional<std::vector<Dimension>> shape;
  std::string_view shape_text;
  // The argument whose whole shape it has.
  int shape_from = kNoArgument;
  int carries = kNoArgument;
};

struct Choice {
  bool holds(const Call& call) const;

  int argument;
  bool given = false;
  Values values;
};

struct Form {
  std::vector<Choice> conditions;
  std::vector<Choice> choices;
  std::vector<std::pair<int, std::string>> unsupported;
  std::vector<Pattern> arguments;
  std::vector<Pattern> results;
  std::vector<int> split;
};

struct Contract {
  std::vector<std::string> labels;
  // The labels that are integer arguments, and their arguments.
  std::vector<std::pair<int, int>> given_sizes;
  std::vector<Form> forms;
};

Contract parse_contract(const Overload& overload);

// Throws a Refusal unless the call keeps the contract. `sizes` borrows from its tensors.
const Form& match(const Call& call, Sizes& sizes);

// The other three take what match() gave.
Outputs outputs_by(const Form& form, const Call& call, const Sizes& sizes);
Splits splits_by(const Form& form, const Call& call, const Sizes& sizes, const Outputs& outputs);

// The first tensor of an argument that is one, or a list of them. Otherwise undefined.
Tensor first_tensor(const c10::IValue& value);

}  // namespace anypu::vendor_ops
