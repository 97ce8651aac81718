"""Rewrites a kernel so that its calls and operators go through helpers. Its lines keep their numbers."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

PREFIX = "_anypu_"
_BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_UNARY = {ast.USub: "negative", ast.Invert: "inverse", ast.Not: "negation"}


def _help(name: str, place: ast.AST, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(PREFIX + name, ast.Load()), list(arguments), []), place)


def _named(value: ast.expr, target: ast.expr) -> ast.expr:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        value.elts = [_help("assigned", each, each) for each in value.elts]
    return _help("assigned", value, value)


class _Rewriter(ast.NodeTransformer):
    """Each method sees a node whose children are rewritten already."""

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        return getattr(self, f"after_{type(node).__name__}", lambda same: same)(node)

    def after_Call(self, node: ast.Call) -> ast.expr:
        called = node.func
        if isinstance(called, ast.Attribute):
            node.func = _help("method", called, called.value, ast.Constant(called.attr))
        else:
            node.func = _help("callee", called, called)
        return node

    def after_BinOp(self, node: ast.BinOp) -> ast.expr:
        name = _BINARY.get(type(node.op))
        return _help(name, node, node.left, node.right) if name else node

    def after_Compare(self, node: ast.Compare) -> ast.expr:
        name = _BINARY.get(type(node.ops[0]))
        return _help(name, node, node.left, *node.comparators) if name and len(node.ops) == 1 else node

    def after_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        name = _UNARY.get(type(node.op))
        return _help(name, node, node.operand) if name else node.operand

    def after_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operands = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), value) for value in node.values]
        return _help("junction", node, ast.Constant(type(node.op).__name__.lower()), *operands)

    def after_Slice(self, node: ast.Slice) -> ast.expr:
        return _help(
            "slice", node, *(part or ast.Constant(None) for part in (node.lower, node.upper, node.step))
        )

    def after_Subscript(self, node: ast.Subscript) -> ast.expr:
        return _help("subscript", node, node.value, node.slice) if isinstance(node.ctx, ast.Load) else node

    def after_Attribute(self, node: ast.Attribute) -> ast.expr:
        is_special = node.attr in ("T", "value") and isinstance(node.ctx, ast.Load)
        return _help("attribute", node, node.value, ast.Constant(node.attr)) if is_special else node

    def after_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        node.test = _help("truth", node.test, node.test)
        return node

    after_IfExp = after_While = after_If

    def after_Assert(self, node: ast.Assert) -> ast.stmt:
        return ast.copy_location(
            ast.Expr(_help("assert", node, node.test, node.msg or ast.Constant(""))), node
        )

    def after_Assign(self, node: ast.Assign) -> ast.stmt:
        node.value = _named(node.value, node.targets[0])
        return node

    def after_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value and "constexpr" not in ast.unparse(node.annotation):
            node.value = _named(node.value, node.target)
        return node

    def after_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        if not isinstance(node.target, ast.Name):
            return node
        before = ast.Name(node.target.id, ast.Load())
        value = self.after_BinOp(ast.copy_location(ast.BinOp(before, node.op, node.value), node))
        return ast.copy_location(ast.Assign([node.target], _named(value, node.target)), node)


def _function_in(code: CodeType, name: str) -> CodeType:
    return next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)


def rewrite(function: FunctionType, helpers: Mapping[str, Any]) -> Callable[..., Any]:
    """The result shares the function's globals and closure, and adds nothing to them."""
    lines, first_line = inspect.getsourcelines(function)
    definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    ast.increment_lineno(definition, first_line - 1)
    definition.decorator_list = []
    definition.body = [_Rewriter().visit(statement) for statement in definition.body]
    # Or else a global of its own name would mean the rewritten function.
    name, definition.name = definition.name, PREFIX + "kernel"

    cells = {PREFIX + key: CellType(helper) for key, helper in {**helpers, "slice": slice}.items()}
    cells.update(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    module: Any = ast.parse(f"def enclosing({', '.join(cells)}): pass")
    module.body[0].body = [definition]
    compiled = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    code = _function_in(_function_in(compiled, "enclosing"), definition.name).replace(co_name=name)
    closure = tuple(cells[each] for each in code.co_freevars)
    rewritten = FunctionType(code, function.__globals__, name, function.__defaults__, closure)
    rewritten.__qualname__, rewritten.__kwdefaults__ = name, function.__kwdefaults__
    return rewritten
