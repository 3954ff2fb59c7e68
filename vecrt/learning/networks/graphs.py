"""Message passing over a batch of graphs."""

from typing import Any

from torch import Tensor, nn
from torch_geometric.nn import GINConv, GINEConv

from vecrt.learning.networks.tensors import pool


class MessagePassing(nn.Module):
    """Returns the features of each graph, and (the features of each node, the graphs' node offsets).

    Messages run from a link's source to its target. Nothing depends on the size of a graph.
    """

    def __init__(self, nodes: Any, edges: Any, layers: int, width: int) -> None:
        super().__init__()
        self.nodes = nodes
        self.edges = edges
        self.entry = nn.Sequential(nn.Linear(nodes.size, width), nn.ReLU(), nn.Linear(width, width))
        self.rounds = nn.ModuleList()
        for _ in range(layers):
            update = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            self.rounds.append(GINConv(update) if edges is None else GINEConv(update, edge_dim=edges.size))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.size = 2 * width

    def forward(self, graphs: Any) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        node_features, _ = self.nodes(graphs.x)
        nodes = self.entry(node_features)
        links = [graphs.edge_index]
        if self.edges is not None:
            edge_features, _ = self.edges(graphs.edge_attr)
            links.append(edge_features)
        for exchange, norm in zip(self.rounds, self.norms):
            nodes = norm(nodes + exchange(nodes, *links))
        return pool(nodes, graphs.batch, len(graphs.ptr) - 1), (nodes, graphs.ptr)
