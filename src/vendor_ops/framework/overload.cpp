#include "vendor_ops/framework/overload.h"

#include <algorithm>
#include <array>

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include "vendor_ops/framework/contract.h"
#include "vendor_ops/framework/gradient.h"
#include "vendor_ops/framework/limits.h"
#include "vendor_ops/framework/tokens.h"

namespace anypu::vendor_ops {
namespace {

constexpr std::array<std::string_view, 10> kRoleNames{"read",  "write", "update",  "part",  "lookup",
                                                      "index", "host",  "lengths", "group", "polled"};

c10::FunctionSchema parse_schema(std::string_view text) {
  const bool qualified = text.find("::") < text.find('(');
  return torch::jit::parseSchema((qualified ? "" : "npu::") + std::string(text));
}

bool is_marked_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void read_marks(Overload& overload) {
  const auto& arguments = overload.schema.arguments();
  for (int index = 0; index < std::ssize(arguments); ++index) {
    if (!is_marked_written(arguments[index])) continue;
    overload.roles[index] = Role::kUpdate;
    for (size_t result = 0; result < overload.returned.size(); ++result) {
      const c10::AliasInfo* mark = overload.schema.returns()[result].alias_info();
      if (mark != nullptr && *mark == *arguments[index].alias_info()) overload.returned[result] = index;
    }
  }
}

void read_roles(Overload& overload) {
  Tokens tokens(overload, overload.row.roles);
  while (!tokens.done()) {
    const int argument = tokens.argument();
    tokens.expect("=");
    const auto* role = std::ranges::find(kRoleNames, tokens.take());
    if (role == kRoleNames.end()) tokens.fail("a role");
    overload.roles[argument] = static_cast<Role>(role - kRoleNames.begin());
    if (tokens.accept(">")) overload.returned.at(tokens.integer()) = argument;
  }
  const int out = overload.find("out");
  if (out != kNoArgument && is_written(overload.roles[out]) &&
      overload.schema.arguments()[out].type()->kind() == c10::TypeKind::ListType) {
    overload.out = out;
    std::ranges::fill(overload.returned, out);
  }
}

std::optional<c10::FunctionSchema> traceable_schema(const Overload& overload) {
  const auto& declared = overload.schema.arguments();
  bool is_needed =
      std::ranges::any_of(overload.returned, [](int argument) { return argument != kNoArgument; });
  for (size_t i = 0; i < declared.size(); ++i) {
    is_needed |= is_written(overload.roles[i]) && !is_marked_written(declared[i]);
  }
  if (!is_needed) return std::nullopt;

  const auto text_of = [](const c10::Argument& argument) {
    return c10::str(c10::Argument(argument.name(), argument.type(), argument.real_type(), argument.N()));
  };
  std::vector<std::string> arguments, returns;
  for (size_t i = 0; i < declared.size(); ++i) {
    std::string& text = arguments.emplace_back(text_of(declared[i]));
    if (is_written(overload.roles[i])) text.insert(std::size("Tensor") - 1, c10::str("(a", i, "!)"));
  }
  for (size_t i = 0; i < overload.returned.size(); ++i) {
    if (overload.returned[i] == kNoArgument) returns.push_back(text_of(overload.schema.returns()[i]));
  }
  std::string name = overload.name;
  std::ranges::replace_if(name, [](char letter) { return letter == ':' || letter == '.'; }, '_');
  return parse_schema(c10::str("anypu::", name, "_traceable(", c10::Join(", ", arguments), ") -> (",
                               c10::Join(", ", returns), ")"));
}

}  // namespace

Overload::Overload(const Schema& row, const Definition& definition)
    : row(row),
      definition(definition),
      schema(parse_schema(row.text)),
      name(c10::toString(schema.operator_name())),
      roles(schema.arguments().size(), Role::kRead),
      returned(schema.returns().size(), kNoArgument) {
  read_marks(*this);
  read_roles(*this);
  if (!definition.compose) traceable = traceable_schema(*this);
}

Overload::~Overload() = default;

int Overload::find(std::string_view argument) const {
  const auto& all = schema.arguments();
  const auto found = std::ranges::find(all, argument, &c10::Argument::name);
  return found == all.end() ? kNoArgument : static_cast<int>(found - all.begin());
}

const c10::IValue& Overload::given_result(const Values& arguments, size_t result) const {
  return returned[result] == out ? arguments[out].toListRef()[result] : arguments[returned[result]];
}

const Contract& Overload::contract() const {
  c10::call_once(parsed_contract_, [&] { contract_ = std::make_unique<Contract>(parse_contract(*this)); });
  return *contract_;
}

const Gradient& Overload::gradient() const {
  c10::call_once(parsed_gradient_, [&] { gradient_ = std::make_unique<Gradient>(parse_gradient(*this)); });
  return *gradient_;
}

const Limits& Overload::limits() const {
  c10::call_once(parsed_limits_, [&] { limits_ = std::make_unique<Limits>(read_limits(*this)); });
  return *limits_;
}

}  // namespace anypu::vendor_ops
