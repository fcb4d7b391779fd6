import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasdebug import UsageError
from kerasdebug.diff.selection import IndexSelection
from tests.events import synthetic

LAYERS = synthetic.report({"n40": "wrong"}, names=[f"n{i}" for i in range(50)]).layers


def picked(text):
    return [layer.index for layer in IndexSelection.parse(text).pick(reversed(LAYERS))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0-3,9,47-100", [0, 1, 2, 3, 9, 47, 48, 49]),
        (" 2 - 4 , 3-5,3 ", [2, 3, 4, 5]),
        ("-1", list(range(50))),
        (-1, list(range(50))),
        (0, [0]),
        ("Faults, 1", [1, 40]),
        ("49-999999999", [49]),
    ],
)
def test_a_selection_picks_each_layer_once_and_in_order(text, expected):
    assert picked(text) == expected


@pytest.mark.parametrize("text", [None, False, "", " ", "none", "None"])
def test_some_values_select_nothing(text):
    assert not IndexSelection.parse(text)
    assert picked(text) == []


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("0,5-2", "'5-2' runs backwards"),
        ("1,a", "'a'"),
        ("-2", "'-2'"),
        ("1-", "'1-'"),
        ("1 2", "'1 2'"),
        ("²", "'²'"),
        ("1,,2", "comma"),
        ("9" * 5000, "'9999"),
        ("1," * 20_000, "20,000 characters"),
        (True, "True"),
        (1.5, "1.5"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_an_error_names_the_bad_part(text, named):
    with pytest.raises(UsageError, match=named):
        IndexSelection.parse(text)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), min_size=1))
def test_ranges_select_their_union(spans):
    text = ",".join(f"{first}-{first + more}" for first, more in spans)
    union = {index for first, more in spans for index in range(first, first + more + 1)}
    assert picked(text) == sorted(union & set(range(50)))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from([*"0179,,- x", "faults", "-1"]), max_size=8).map("".join))
def test_any_text_is_refused_or_prints_as_an_equal_selection(text):
    try:
        selection = IndexSelection.parse(text)
    except UsageError:
        return
    assert IndexSelection.parse(str(selection)) == selection
