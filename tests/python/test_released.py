"""What a release stored still opens, and what it offered can still be called. See tests/data/released."""

import importlib.util
import json
import pkgutil
import re

import _anypu_launch._options as _options
import pytest
import torch

from anypu._native import C
from released import interface, stored
from support import ROOT

RELEASES = sorted(path.parent for path in (ROOT / "tests" / "data" / "released").glob("*/values.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def lines(release, name):
    return (release / f"{name}.txt").read_text().splitlines()


def broken_calls(old, new):
    """Why a call written for the old parameters would fail or mean something else. See `parameters`."""
    old, new = ([re.fullmatch(r"(\w+) (\w+)(=.*)?", each).groups() for each in side] for side in (old, new))
    kinds = {kind for kind, _, _ in new}
    in_order = [each for each in new if each[0] in ("any", "positional_only")]
    by_name = {each[1]: each for each in new if each[0] in ("any", "keyword_only")}
    reached = set()
    for position, (kind, name, default) in enumerate(old):
        if kind.startswith("var_"):
            return
        by_position = in_order[position] if position < len(in_order) else None
        ways = {"var_positional": by_position} if kind != "keyword_only" else {}
        ways |= {"var_keyword": by_name.get(name)} if kind != "positional_only" else {}
        if any(found is None and fallback not in kinds for fallback, found in ways.items()):
            yield f"{name} is not accepted"
        targets = set(ways.values()) - {None}
        if len(targets) > 1:
            yield f"{name} has moved"
        if any(default and now != default for _, _, now in targets):
            yield f"the default of {name} has changed"
        reached |= targets
    for each in new:
        if each not in reached and each[2] is None and not each[0].startswith("var_"):
            yield f"{each[1]} is required"


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, None),
        (lambda *args, **kwargs: 0, None),
        (lambda a: 0, "b is not accepted"),
        (lambda a, c=1: 0, "b is not accepted"),
        (lambda a, *, b=1: 0, "b is not accepted"),
        (lambda a, c=1, b=1: 0, "b has moved"),
        (lambda a, b=2: 0, "the default of b has changed"),
        (lambda a, b=1, *, c: 0, "c is required"),
    ],
)
def test_the_comparison_notices_each_kind_of_break(new, reason):
    reasons = list(broken_calls(interface.parameters(lambda a, b=1: 0), interface.parameters(new)))
    assert reasons == ([reason] if reason else [])


def test_python_names_take_the_same_calls(release):
    problems = [name for name in interface.NOT_IMPORTED if importlib.util.find_spec(name) is None]
    for name, old in (line.split("\t") for line in lines(release, "python")):
        try:
            new = interface.parameters(value := pkgutil.resolve_name(name))
        except (AttributeError, ImportError):
            problems.append(f"{name} is gone")
            continue
        if (old := json.loads(old)) is not None and not callable(value):
            problems.append(f"{name} cannot be called")
        elif old is not None and new is not None:
            problems += [f"{name}: {reason}" for reason in broken_calls(old, new)]
    assert problems == []


def schema_parameters(schema, renamed=""):
    old, _, new = renamed.partition("=")
    return [
        f"{'keyword_only' if each.kwarg_only else 'any'} {new if each.name in old.split('+') else each.name}"
        + (f"={each.default_value!r}" if each.has_default_value() else "")
        for each in schema.arguments
    ]


def test_operators_take_the_same_calls(release):
    # test_released_keywords makes the calls with these names.
    old_names = {overload.name: overload.old_names for overload in C.vendor_ops.overloads()}
    problems = []
    for old in map(torch._C.parse_schema, lines(release, "operators")):
        overloads = {each.overload_name: each for each in torch._C._jit_get_schemas_for_operator(old.name)}
        if (new := overloads.get(old.overload_name)) is None:
            problems.append(f"{old} is gone")
            continue
        renamed = old_names.get(f"{old.name}.{old.overload_name}".rstrip("."), "")
        reasons = list(broken_calls(schema_parameters(old, renamed), schema_parameters(new)))
        reasons += ["the results have changed"] if len(old.returns) != len(new.returns) else []
        problems += [f"{old.name}: {reason}" for reason in reasons]
    assert problems == []


def test_headers_declare_the_same(release):
    """A function may gain parameters that have defaults, and a struct or an enum may grow at its end."""
    today = interface.header_declarations()
    members = {}
    for line in lines(release, "headers"):
        place, _, declaration = line.rpartition("\t")
        if "(" in declaration or not re.search(r"::[A-Z]\w*$", place):
            head, parenthesis, tail = line.rpartition(")")
            pattern = re.escape(head) + (r"(,? ?[^,]+ = [^,]+)*\)" if parenthesis else "") + re.escape(tail)
            assert any(re.fullmatch(pattern, each) for each in today), line
        else:
            members.setdefault(place, []).append(line)
    for place, old in members.items():
        new = [each for each in today if each.startswith(f"{place}\t") and "(" not in each]
        assert new[: len(old)] == old


def test_options_and_variables_remain(release):
    assert sorted(set(lines(release, "options")) - {*interface.options(), *interface.variables()}) == []


@pytest.mark.parametrize(
    "options",
    [
        *({"chip": chip} for chip in ("Ascend910B3", "Ascend950", "950", "generic")),
        {"allow": "cpu-fallback:lgamma, documented_limit,FLOAT64-CAST", "strict": "true"},
        {"memory": "16 gb", "devices": "32", "shuffle": "0", "on": "CPU"},
    ],
)
def test_the_first_releases_spellings_are_accepted(options):
    assert _options.Settings(options, "--").devices == int(options.get("devices", 4))


@pytest.mark.host_only("a GPU draws other numbers")
def test_checkpoints_load_and_training_resumes(release):
    with stored.internal_formats():
        values = stored.values_of(torch.load(release / "checkpoint.pt", weights_only=True))
    for name, expected in json.loads((release / "values.json").read_text()).items():
        assert values[name] == (
            pytest.approx(expected, abs=1e-4) if name.startswith("resumed") else expected
        ), name


def outline(value):
    """The paths of a JSON value, each with the type at its end."""
    if isinstance(value, dict):
        return {(key, *rest) for key, item in value.items() for rest in outline(item)}
    if isinstance(value, list):
        return {("[]", *rest) for item in value for rest in outline(item)}
    return {(type(value).__name__,)}


def test_a_reader_of_the_report_finds_the_same(release, tmp_path):
    stored.write_report(tmp_path / "report.json")
    old, new = (json.loads((folder / "report.json").read_text()) for folder in (release, tmp_path))
    assert outline(old) <= outline(new) and old["format_version"] == new["format_version"]
    [old], [new] = old["processes"], new["processes"]
    keys = ("rank", "chip", "capacity", "sanitized")
    assert [old[key] for key in keys] == [new[key] for key in keys]
    before, now = (
        {tuple(each[key] for key in ("rule", "operator", "line", "count")) for each in process["findings"]}
        for process in (old, new)
    )
    assert len(before) >= 4 and before <= now
