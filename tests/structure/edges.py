"""A graph's edges, as kerasdebug sees them and as each format's own library does."""

import numpy as np


def ours(structure):
    labels = structure.labels
    return {(labels[i], labels[j]) for i, j in zip(*np.nonzero(structure.adjacency), strict=True)}


def is_topological(structure):
    return not np.tril(structure.adjacency).any()


def between(kept, edges):
    """The edges among some nodes, where a path through the others counts as one."""
    sources = {}
    for source, user in edges:
        sources.setdefault(user, []).append(source)
    found = set()
    for user in kept:
        pending, seen = list(sources.get(user, ())), set()
        while pending:
            source = pending.pop()
            if source in kept:
                found.add((source, user))
            elif source not in seen:
                seen.add(source)
                pending += sources.get(source, ())
    return found


def of_keras(model):
    """For a functional model without nesting or shared layers."""
    import keras

    makers = {id(x): op.name for op in model.operations for x in keras.tree.flatten(op.output)}
    return {
        (makers[id(x)], op.name)
        for op in model.operations
        for x in keras.tree.flatten(op.input)
        if makers[id(x)] != op.name
    }


def of_tensorflow(graph):
    return {(x.op.name, op.name) for op in graph.get_operations() for x in op.inputs}


def of_onnx(model):
    graph = model.graph
    outer = {x.name for x in graph.input}.union(*(node.output for node in graph.node))

    def taken(node):
        inner = [each for attribute in node.attribute for each in attribute.g.node]
        return [*node.input, *(name for each in inner for name in taken(each) if name in outer)]

    makers = {output: node.name or node.output[0] for node in graph.node for output in node.output}
    return {
        (makers.get(name, name), node.name or node.output[0])
        for node in graph.node
        for name in taken(node)
        if name
    }


def of_litert(path):
    """The interpreter's edges between places: the inputs, and then the operators."""
    from ai_edge_litert import interpreter

    loaded = interpreter.Interpreter(
        str(path),
        experimental_op_resolver_type=interpreter.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    inputs = [tensor["index"] for tensor in loaded.get_input_details()]
    makers = {tensor: place for place, tensor in enumerate(inputs)}
    edges, kinds = set(), ["Input"] * len(inputs)
    for operator in loaded._get_ops_details():
        sources = [makers[tensor] for tensor in operator["inputs"] if tensor in makers]
        # One that takes only weights, such as DEQUANTIZE, has no place.
        if sources:
            edges.update((source, len(kinds)) for source in sources)
            makers.update(dict.fromkeys(operator["outputs"], len(kinds)))
            kinds.append(operator["op_name"])
    return edges, kinds


def by_place(structure):
    edges = {(int(i), int(j)) for i, j in zip(*np.nonzero(structure.adjacency), strict=True)}
    return edges, [node.kind for node in structure.nodes]
