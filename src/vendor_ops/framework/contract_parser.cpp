#include <algorithm>

#include "vendor_ops/framework/contract.h"
#include "vendor_ops/framework/tokens.h"

namespace anypu::vendor_ops {
namespace {

class ContractParser {
 public:
  explicit ContractParser(const Overload& overload)
      : overload_(overload), tokens_(overload, overload.definition.contract) {}

  Contract parse() && {
    Form shared;
    if (!tokens_.done() && !at_form()) clauses(shared);
    results(shared);
    while (!tokens_.done()) contract_.forms.push_back(form(shared));
    if (contract_.forms.empty()) contract_.forms.push_back(std::move(shared));
    return std::move(contract_);
  }

 private:
  bool at_form() const { return tokens_.peek() == "when" || tokens_.peek() == "otherwise"; }

  Form form(Form form) {
    if (!tokens_.accept("otherwise")) {
      tokens_.expect("when");
      do {
        form.conditions.push_back(choice(tokens_.argument()));
      } while (tokens_.accept("and"));
    }
    if (tokens_.accept(",")) clauses(form);
    results(form);
    return form;
  }

  void clauses(Form& form) {
    do {
      if (tokens_.accept("split")) {
        split(form);
      } else if (tokens_.accept("unsupported")) {
        unsupported(form);
      } else if (const int argument = tokens_.argument(); tokens_.accept(":")) {
        Pattern wanted = pattern(form);
        wanted.argument = argument;
        wanted.carries = tokens_.accept("as") ? tokens_.argument() : kNoArgument;
        form.arguments.push_back(std::move(wanted));
      } else {
        form.choices.push_back(choice(argument));
      }
    } while (tokens_.accept(","));
  }

  void results(Form& form) {
    if (!tokens_.accept("->")) return;
    do {
      const Pattern& result = form.results.emplace_back(pattern(form));
      if (!result.shape || result.dtypes.size() + (result.dtype_from == kNoArgument ? 0 : 1) != 1) {
        tokens_.fail("a result with one dtype and a shape");
      }
    } while (tokens_.accept(","));
  }

  void split(Form& form) {
    tokens_.expect("(");
    do {
      form.split.push_back(label());
    } while (tokens_.accept(","));
    tokens_.expect(")");
  }

  void unsupported(Form& form) {
    tokens_.expect("(");
    const std::string why = tokens_.constant().toStringRef();
    tokens_.expect(":");
    do {
      form.unsupported.emplace_back(tokens_.argument(), why);
    } while (tokens_.accept(","));
    tokens_.expect(")");
  }

  Choice choice(int argument) {
    tokens_.expect("=");
    Choice choice{argument, tokens_.accept("given")};
    if (choice.given) return choice;
    do {
      choice.values.push_back(tokens_.constant());
    } while (tokens_.accept("|"));
    return choice;
  }

  Pattern pattern(const Form& form) {
    Pattern pattern;
    if (tokens_.accept("like")) {
      copy_shape(form, pattern);
      pattern.dtype_from = pattern.shape_from;
      return pattern;
    }
    do {
      add_dtypes(pattern);
    } while (tokens_.accept("|"));
    const char* opening = tokens_.peek().data();
    if (!tokens_.accept("[")) return pattern;
    if (tokens_.accept("shape")) {
      copy_shape(form, pattern);
      tokens_.expect("]");
      return pattern;
    }
    pattern.shape.emplace();
    while (tokens_.peek() != "]") {
      if (!pattern.shape->empty()) tokens_.expect(",");
      pattern.shape->push_back(dimension());
    }
    pattern.shape_text = {opening, tokens_.take().end()};
    return pattern;
  }

  void copy_shape(const Form& form, Pattern& pattern) {
    tokens_.expect("(");
    const int model = tokens_.argument();
    const auto found = std::ranges::find(form.arguments, model, &Pattern::argument);
    if (found == form.arguments.end() || !found->shape)
      tokens_.fail("an argument whose shape was given before");
    tokens_.expect(")");
    pattern.shape = found->shape;
    pattern.shape_text = found->shape_text;
    pattern.shape_from = model;
  }

  void add_dtypes(Pattern& pattern) {
    const auto add = [&](std::initializer_list<std::string_view> names) {
      for (const std::string_view name : names) pattern.dtypes.push_back(find_dtype(name));
    };
    if (overload_.find(tokens_.peek()) != kNoArgument) {
      pattern.dtype_from = tokens_.argument();
    } else if (tokens_.accept("float")) {
      add({"float16", "bfloat16", "float32"});
    } else if (tokens_.accept("index")) {
      add({"int32", "int64"});
    } else if (!tokens_.accept("any")) {
      if (find_dtype(tokens_.peek()) == nullptr) tokens_.fail("a dtype");
      add({tokens_.take()});
    }
  }

  Dimension dimension() {
    using Kind = Dimension::Kind;
    if (tokens_.accept("*")) return {.kind = Kind::kGroup, .labels = {label()}};
    if (tokens_.accept("+")) return {.kind = Kind::kGroup, .labels = {label()}, .least = 1};
    Dimension dimension;
    if (tokens_.peek() == "ones" || tokens_.peek() == "broadcast") {
      dimension.kind = tokens_.take() == "ones" ? Kind::kOnes : Kind::kBroadcast;
      tokens_.expect("(");
      dimension.labels = {label()};
      tokens_.expect(")");
      return dimension;
    }
    do {
      if (tokens_.at_integer()) {
        dimension.factor *= tokens_.integer();
      } else {
        dimension.labels.push_back(label());
      }
    } while (tokens_.accept("*"));
    if (tokens_.accept("@")) dimension.placed_by = tokens_.argument();
    return dimension;
  }

  int label() {
    const std::string_view name = tokens_.take();
    std::vector<std::string>& labels = contract_.labels;
    const int index = static_cast<int>(std::ranges::find(labels, name) - labels.begin());
    if (index < std::ssize(labels)) return index;
    labels.emplace_back(name);
    const int argument = overload_.find(name);
    if (argument != kNoArgument && overload_.schema.arguments()[argument].type() == c10::IntType::get()) {
      contract_.given_sizes.emplace_back(index, argument);
    }
    return index;
  }

  const Overload& overload_;
  Tokens tokens_;
  Contract contract_;
};

}  // namespace

Contract parse_contract(const Overload& overload) { return ContractParser(overload).parse(); }

}  // namespace anypu::vendor_ops
