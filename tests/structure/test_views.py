"""The views of a graph, folding, and differences."""

import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasdebug as kd
from kerasdebug.structure.blocks import fold_blocks
from kerasdebug.structure.differences import differences
from kerasdebug.structure.nodes import Node, Source, sources_first
from kerasdebug.structure.structure import VIEWS
from tests.structure import edges

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def graph(*rows):
    """An input, and a node for each `(name, kind, places of its inputs)`."""
    nodes = [Node(name, kind, tuple(map(Source, inputs))) for name, kind, inputs in rows]
    return kd.Structure((Node("x", "Input", is_input=True), *nodes), (Source(len(rows)),), "Test")


CELL = graph(("a", "conv", [0]), ("b", "pool", [0]), ("c", "conv", [2]), ("d", "add", [1, 3]))


@st.composite
def graphs(draw):
    """Every node of these leads to the output."""
    rows = []
    for place in range(draw(st.integers(1, 12))):
        inputs = draw(st.lists(st.integers(0, place), max_size=2))
        name = f"{draw(st.sampled_from('pq'))}/{place}"
        rows.append((name, draw(st.sampled_from("fg")), [*inputs, draw(st.integers(0, place))]))
    return graph(*rows, ("end", "join", range(len(rows) + 1)))


def test_the_compact_string_lists_each_nodes_inputs():
    assert CELL.compact == "|conv~0|+|pool~0|+|conv~2|+|add~1|add~3|"


def test_the_drawing_shows_branches_and_joins():
    assert CELL.view("ascii").splitlines() == [
        "o    x  Input",
        "+-o  0 a  conv",
        "* |  1 b  pool",
        "* |  2 c  conv",
        "*-'  3 d  add",
    ]


@quick
@given(graphs())
def test_every_view_has_the_same_edges(structure):
    expected = {(s.place, at) for at, node in enumerate(structure.nodes) for s in node.inputs}
    groups = enumerate(structure.compact.split("+"), 1)
    listed = enumerate(json.loads(structure.view("json"))["nodes"])
    arrows = re.findall(r"n(\d+) -> n(\d+)", structure.view("dot"))
    assert {(int(s), at) for at, text in groups for s in re.findall(r"~(\d+)", text)} == expected
    assert {(source, at) for at, node in listed for source, _ in node["inputs"]} == expected
    assert {(int(source), int(at)) for source, at in arrows} == expected
    assert edges.by_place(structure)[0] == expected
    assert np.array_equal(np.loadtxt(io.StringIO(structure.view("adjacency"))), structure.adjacency)


@pytest.mark.parametrize("view", VIEWS)
def test_names_stay_text(view):
    name = 'a"];\\\n\x1b[2J&lt;|~+'
    text = graph((name, name, [0])).view(view)
    assert "\x1b" not in text
    assert text.count("\n") == graph(("a", "a", [0])).view(view).count("\n")
    if view == "dot":
        assert re.sub(r'"(\\.|[^"\\])*"', "", text.splitlines()[3]) == "  n1 [label=];"


def test_depth_folds_blocks(saved):
    structure = kd.describe(saved / "model.keras", depth=1)
    assert structure.labels[:3] == ["image", "stem", "block"]
    assert structure.nodes[2].settings == {"nodes": "3", "parameters": str(4 * 4 + 4 * 4 + 4)}
    assert structure.nodes[2].outputs == (((None, 8, 8, 4), "float32"),)
    with pytest.raises(kd.UsageError, match="depth=0"):
        kd.describe(saved / "model.keras", depth=0)


@quick
@given(graphs())
def test_folding_makes_no_loop_and_loses_no_node(structure):
    folded = fold_blocks(structure, 1)
    assert edges.is_topological(folded)
    assert sum(int(node.settings.get("nodes", 1)) for node in folded.nodes) == len(structure.nodes)
    assert len(set(folded.labels)) == len(folded.labels)


@quick
@given(graphs(), st.data())
def test_names_and_order_are_no_difference_but_one_change_is(structure, data):
    nodes = structure.nodes
    shuffled = [0, *data.draw(st.permutations(range(1, len(nodes))))]
    order = sources_first(shuffled, lambda at: [source.place for source in nodes[at].inputs])
    twins = [
        replace(
            nodes[at],
            name=f"n{at}",
            inputs=tuple(Source(order.index(source.place)) for source in nodes[at].inputs),
        )
        for at in order
    ]
    assert differences(structure, replace(structure, nodes=tuple(twins))) == []
    place = data.draw(st.integers(1, len(nodes) - 1))
    twins[place] = replace(twins[place], settings={"units": "3"})
    (found,) = differences(structure, replace(structure, nodes=tuple(twins)))
    assert (found.first, found.second) == (nodes[order[place]].name, twins[place].name)
    assert found.text.endswith("units unset -> 3")


def test_a_moved_edge_is_a_difference():
    moved = graph(("a", "conv", [0]), ("b", "pool", [1]), ("c", "conv", [2]), ("d", "add", [1, 3]))
    assert [found.text for found in differences(CELL, moved)] == ["~ 1 b: inputs x -> a"]


def test_a_long_chain_meets_no_recursion_limit():
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    chain = GraphDef()
    for place in reversed(range(3000)):
        chain.node.add(name=f"n{place}", op="Step", input=[f"n{place - 1}"] * bool(place))
    structure = kd.describe(chain)
    assert structure.labels == [f"n{place}" for place in range(3000)]
    assert structure.view("ascii").count("\n") == 2999
    assert differences(structure, structure) == []
