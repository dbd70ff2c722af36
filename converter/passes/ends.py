"""Keep the graph's outputs out of the other passes' way.

While they run, each output stands behind an Identity. No pass then has to ask whether a value is
an output, and the names that callers rely on stay put.
"""

import onnx_ir as ir

from symserve.converter.passes.editor import Editor, first, op_of


def shield_outputs(edit: Editor) -> None:
    for graph in edit.graphs:
        for index, value in enumerate(graph.outputs):
            shield = ir.Value(name=value.name, type=value.type, shape=value.shape)
            if value.producer() is None:  # an input keeps its name, so the output must too
                if graph is edit.graph:
                    continue
                shield.name = edit.unique(value.name)
            else:
                value.name = edit.unique(f"{value.name}/inner")
            graph.append(ir.node("Identity", [value], outputs=[shield], name=edit.unique("output")))
            graph.outputs[index] = shield


def unshield_outputs(edit: Editor) -> None:
    for graph in edit.graphs:
        for index, shield in enumerate(graph.outputs):
            if (node := shield.producer()) is None or op_of(node) != "Identity":
                continue
            value = first(node)
            producer = value.producer()
            if producer is not None and producer.graph is graph and not value.is_graph_output():
                graph.outputs[index] = value
                graph.remove(node, safe=True)
                value.name, value.type, value.shape = shield.name, shield.type, shield.shape
                value.meta.update(shield.meta)
