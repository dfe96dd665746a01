"""Record the values that relocation left to be inferred. Importing this module imports sympy and dynamo."""

from msgspec.structs import replace

from loader.bridge.build.fakes import Fakes
from loader.bridge.capture.values import ValueRecorder
from loader.errors import blaming_the_file
from loader.format.interning import Table
from loader.records import INFERRED, Graph, Node, Program


def with_all_values(program: Program) -> Program:
    recorder = ValueRecorder()
    recorder.table = Table(program.values)

    def complete(graph: Graph) -> Graph:
        def valued(node: Node) -> Node:
            if node.value != INFERRED:
                return node
            return replace(node, value=recorder.add(fakes.meta(graph, node)["val"]))

        subgraphs = {name: complete(child) for name, child in graph.subgraphs.items()}
        return replace(graph, nodes=tuple(map(valued, graph.nodes)), subgraphs=subgraphs)

    with blaming_the_file("The shapes recorded for the program contradict each other"):
        fakes = Fakes(program)
        graph = complete(program.graph)
    return replace(program, graph=graph, values=tuple(recorder.table.items))
