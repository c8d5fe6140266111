"""Specs and indexing give the same JSON, or the same refusal, as TensorStore's."""

import pytest
import tensorstore as ts

from conftest import Refused
from generate import Generator, apply

CASES = 3000


def outcome(call):
    try:
        return call()
    except (ValueError, IndexError, Refused) as error:
        return Refused(str(error).split("[source locations")[0])


def describe(spec):
    return {
        "json": spec.to_json(),
        "with_defaults": spec.to_json(include_defaults=True),
        "rank": spec.rank,
        "dtype": spec.dtype and spec.dtype.name,
        "domain": None if spec.domain is None else spec.domain.to_json(),
    }


def contrast(theirs, ours, path=""):
    if isinstance(theirs, dict) and isinstance(ours, dict):
        names = [n for n in theirs | ours if theirs.get(n, "absent") != ours.get(n, "absent")]
        return "".join(contrast(theirs.get(n), ours.get(n), f"{path}/{n}") for n in names[:2])
    return f"\n  {path} theirs: {str(theirs)[:250]}\n  {path} ours:   {str(ours)[:250]}"


def check(pairs, least_refused=0.03):
    """Takes each case with TensorStore's outcome and ours. Both kinds of outcome must be common."""
    differences, refusals = [], 0
    for case, theirs, ours in pairs:
        if isinstance(theirs, Refused) and isinstance(ours, Refused):
            refusals += 1
        elif theirs != ours:
            differences.append(f"{case}{contrast(theirs, ours)}")
    if differences:
        differences.sort(key=len)
        pytest.fail(
            f"{len(differences)} differ:\n" + "\n".join(differences[:: len(differences) // 10 + 1]),
            pytrace=False,
        )
    assert len(pairs) * least_refused < refusals < len(pairs) * 0.6


def test_specs_parse_and_print(ours):
    def case(seed):
        generator = Generator(seed)
        spec = generator.spec(generator.randint(0, 3))
        theirs = outcome(lambda: describe(ts.Spec(spec)))
        return spec, theirs, outcome(lambda: ours.ask(spec=spec))

    check([case(seed) for seed in range(CASES)])


def test_indexing_gives_the_same_transform(ours):
    def case(seed):
        generator, ops = Generator(seed), []
        rank = generator.randint(0, 4)
        spec = {"driver": "zarr3"} | generator.choice(
            [{"transform": generator.transform(rank)}] * 6
            + [{"metadata": {"shape": generator.extents(rank)}}] * 3
            + [{"rank": rank}] * 2
            + [{}]
        )

        def index():
            view = ts.Spec(spec)
            for _ in range(generator.randint(1, 4)):
                ops.append(generator.op(view))
                view = apply(view, ops[-1])
            return describe(view)

        theirs = outcome(index)
        return (spec, ops), theirs, outcome(lambda: ours.ask(spec=spec, ops=ops))

    check([case(seed) for seed in range(CASES)])


def test_domains_intersect(ours):
    def case(seed):
        generator = Generator(seed)
        rank = generator.randint(0, 3)
        a, b = generator.domain(rank), generator.domain(generator.rarely(rank, 1))
        theirs = outcome(lambda: ts.IndexDomain(json=a).intersect(ts.IndexDomain(json=b)).to_json())
        return (a, b), theirs, outcome(lambda: ours.ask(domains=[a, b])["domain"])

    check([case(seed) for seed in range(CASES // 3)])
