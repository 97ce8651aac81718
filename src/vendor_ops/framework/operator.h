#pragma once

#include <ATen/TensorOperators.h>

#include "chip/value.h"
#include "vendor_ops/framework/arguments.h"
#include "vendor_ops/framework/checks.h"
#include "vendor_ops/framework/dtypes.h"
#include "vendor_ops/framework/output.h"
#include "vendor_ops/framework/sizes.h"

namespace anypu::vendor_ops {

// The tensors among a call's results, with lists flattened and arguments that it returns left out.
using Results = at::TensorList;

// What a chip's limits may ask about a call beside its arguments, such as the width of its heads.
using Facts = std::vector<std::pair<std::string_view, chip::Value>>;

// A size, or a truth, as a fact.
inline chip::Value fact(const c10::SymInt& size) { return static_cast<double>(size.expect_int()); }

// The parts of an operator that do not depend on the type of its arguments.
struct Definition {
  template <typename Result, typename... More>
  struct Hook {
    explicit operator bool() const { return function != nullptr; }
    Result operator()(const Call& call, More... more) const { return adapter(function, call, more...); }

    void (*function)() = nullptr;
    Result (*adapter)(void (*)(), const Call&, More...) = nullptr;
  };

  const Schema* schema;
  const char* contract;
  Hook<void, Sizes&> check;
  Hook<Outputs> prepare;
  Hook<Splits> splits;
  Hook<Facts> facts;
  Hook<bool> draws;
  Hook<int64_t> workspace;
  Hook<Tensors> reference;
  Hook<bool, Results> fast;
  Hook<void, Results> compute;
  Hook<void, Results> indices;
  Hook<Tensor, const Tensor&> picks;
  Hook<Tensors> compose;
  const char* gradient;
  Hook<NamedValues> stand_ins;
  Hook<Values, const Values&, const Values&> backward;
};

// One of the vendor's operators. Like theirs, it is a single launch whose temporaries are not device memory.
// `Arguments` is the struct that its row of data/vendor_ops gives.
template <typename Arguments>
struct Operator {
  // At the call, and for the Meta kernel, so sizes may be symbolic.

  // Gives the checks, the results, the DTensor rule and the tests' samples. contract.h has the notation.
  const char* contract = "";
  // Checks what the contract cannot say, and sets the labels that only results have.
  void (*check)(const Arguments&, Sizes&) = nullptr;
  // These two stand in for a contract that cannot describe the results, or how they are split.
  Outputs (*prepare)(const Arguments&) = nullptr;
  Splits (*splits)(const Arguments&) = nullptr;
  // For the conditions of data/chips/ascend/vendor_limits.tsv. The call has passed all checks, and its facts
  // may depend on anything but the values in tensors.
  Facts (*facts)(const Arguments&) = nullptr;
  // Whether this call needs `call.numbers`, and how many bytes of device memory `call.workspace` has.
  bool (*draws)(const Arguments&) = nullptr;
  int64_t (*workspace)(const Arguments&) = nullptr;

  // On the stream, with aliases of the tensors. They may read values without making the caller wait, and what
  // they throw is raised by the next synchronization. An operator has `reference` or `compute`. With neither
  // it only allocates its results, and launches nothing.

  // Returns the values of the results, which are then rounded and stored.
  Tensors (*reference)(const Arguments&) = nullptr;
  // Tried before the reference. Returns false, and does nothing, for a call that it does not take.
  bool (*fast)(const Arguments&, Results) = nullptr;
  // Writes the results, and the arguments that the operator changes.
  void (*compute)(const Arguments&, Results) = nullptr;
  // For a dry run: writes only the integer results, and reads only the integer arguments.
  void (*indices)(const Arguments&, Results) = nullptr;

  // For the sanitizer: the elements of `whole` that the call uses, where `whole` stands for an argument whose
  // role is `part` or `lookup`. It may read only the arguments whose role is `index` or `lengths`, and these
  // may be out of range.
  Tensor (*picks)(const Arguments&, const Tensor& whole) = nullptr;

  // In place of the work: the operator is no launch of its own, but calls differentiable ones on the device.
  Tensors (*compose)(const Arguments&) = nullptr;

  // "OTHER(dy=grad[0], rstd=result[1]) -> input, gamma": the operator OTHER returns the gradients of these
  // arguments. Its other arguments are this call's of the same name.
  // With `backward`, only a list of what that uses: "grad[0], gamma, result[1] -> input, gamma". It finds no
  // other tensor, and an undefined one for the gradient of a result that the program did not use.
  const char* gradient = nullptr;
  // What is kept in place of arguments whose values this call's backward pass does not need.
  NamedValues (*stand_ins)(const Arguments&) = nullptr;
  Values (*backward)(const Arguments&, const Values& results, const Values& grads) = nullptr;
};

void add_definition(const Definition& definition);

// A static Define adds its operator when the device is switched on. It also serves an `out` overload
// that has no Define of its own.
template <typename Arguments>
class Define {
 public:
  explicit Define(const Operator<Arguments>& op) {
    add_definition({&Arguments::kSchema, op.contract, erased(op.check), erased(op.prepare), erased(op.splits),
                    erased(op.facts), erased(op.draws), erased(op.workspace), erased(op.reference),
                    erased(op.fast), erased(op.compute), erased(op.indices), erased(op.picks),
                    erased(op.compose), op.gradient, erased(op.stand_ins), erased(op.backward)});
  }

 private:
  // The only code that is compiled for each operator, beside its own.
  template <typename Result, typename... More>
  static Definition::Hook<Result, More...> erased(Result (*function)(const Arguments&, More...)) {
    return {reinterpret_cast<void (*)()>(function), [](void (*same)(), const Call& call, More... more) {
              return reinterpret_cast<decltype(function)>(same)(Arguments(call), more...);
            }};
  }
};

// For the reference of a gradient operator whose arguments include the forward call's: the gradients of the
// named ones, from the reference of the operator `forward`. `grads` belong to its first results.
Tensors derive_gradients(const Call& call, const Schema& forward, std::initializer_list<const char*> towards,
                         at::TensorList grads);

}  // namespace anypu::vendor_ops
