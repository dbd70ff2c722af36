"""Walk a Symbol graph, and lower each of its nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from symserve.converter.builder import Builder
from symserve.converter.registry import lowering_of, needed_inputs, output_names
from symserve.converter.symbol import Edge, Node, Symbol, ancestors
from symserve.converter.value import Value
from symserve.errors import ConversionError
from symserve.ops.abi import describe
from symserve.ops.plugins import HOW_TO_LOAD


class LayerError(ConversionError):
    """A refusal that names the node at which it arose."""

    def __init__(self, node: Node, cause: object) -> None:
        super().__init__(f"{node.op} {node.name!r}: {cause}")
        self.node = node


def obstacles(nodes: Iterable[Node]) -> list[str]:
    """Every unknown operator and unsupported attribute, found without lowering anything."""
    unknown: dict[str, list[Node]] = {}
    refused: dict[tuple[str, str], Node] = {}
    pending = list(nodes)
    for node in pending:
        for subgraph in node.subgraphs:
            pending += ancestors(subgraph.heads, needed_inputs)
        if entry := lowering_of(node):
            try:
                entry.arguments(node)
            except ConversionError as error:
                refused.setdefault((node.op, str(error)), node)
        elif not node.is_variable:
            custom = f" ({node.attrs.get('op_type')})" if node.op == "Custom" else ""
            unknown.setdefault(node.op + custom, []).append(node)
    return [
        f"unsupported operator {op} at {first.name!r}"
        + (f" and {len(rest)} more" if rest else "")
        + (f" ({HOW_TO_LOAD})" if first.op == "Custom" else "")
        for op, (first, *rest) in unknown.items()
    ] + [str(LayerError(node, cause)) for (_, cause), node in refused.items()]


def lower_nodes(
    g: Builder,
    nodes: Iterable[Node],
    variable: Callable[[Node], Value],
    reserved: Mapping[Edge, str] = {},
) -> dict[Node, Sequence[Value]]:
    """Lower nodes that stand after their inputs. Results get MXNet's names, or `reserved` ones."""
    results: dict[Node, Sequence[Value]] = {}
    for node in nodes:
        if node.is_variable:
            results[node] = [variable(node)]
            continue
        results[node] = lower_node(g, node, _inputs_of(node, results))
        for index, (value, name) in enumerate(zip(results[node], output_names(node), strict=False)):
            # A layer that passes its input on must not take that input's name away.
            if value.onnx.producer() is not None and not value.onnx.meta.get("is_layer"):
                value.onnx.name = reserved.get(Edge(node, index)) or g.unique(name)
                value.onnx.meta["is_layer"] = True
    return results


def lower_node(g: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    entry = lowering_of(node)
    assert entry
    outer, g.layer = g.layer, node.name
    try:
        result = entry.function(g, *inputs, **entry.arguments(node))
    except ConversionError as error:
        raise LayerError(node, error) from error
    except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        # Lowerings take for granted what MXNet checked when it built the graph.
        cause = f"its attributes do not suit its inputs {list(inputs)} ({error})"
        raise LayerError(node, cause) from error
    except Exception as error:  # as from a plugin's lowering
        raise LayerError(node, f"its lowering failed: {describe(error)}") from error
    finally:
        g.layer = outer
    results = result if isinstance(result, Sequence) else [result]
    if not all(isinstance(each, Value) for each in results):
        raise LayerError(node, f"its lowering returned {result!r:.60}, which is not a Value")
    return results


def lower_subgraph(g: Builder, symbol: Symbol, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a nested graph, given a value for each of `symbol.variables()`."""
    variables = symbol.variables()
    if len(variables) != len(inputs):
        raise ConversionError(f"its subgraph takes {len(variables)} inputs, not {len(inputs)}")
    results: dict[Node, Sequence[Value]] = {
        variable: [value] for variable, value in zip(variables, inputs, strict=True)
    }
    # These results are not named as layers: as in MXNet, only the enclosing node's are.
    for node in ancestors(symbol.heads, needed_inputs):
        if not node.is_variable:
            results[node] = lower_node(g, node, _inputs_of(node, results))
    return [result_of(results, head) for head in symbol.heads]


def result_of(results: Mapping[Node, Sequence[Value]], edge: Edge) -> Value:
    if edge.output >= len(results[edge.node]):
        raise LayerError(edge.node, f"its output {edge.output} is not available at inference")
    return results[edge.node][edge.output]


def _inputs_of(node: Node, results: Mapping[Node, Sequence[Value]]) -> list[Value]:
    return [result_of(results, edge) for edge in needed_inputs(node)]
