"""A model's arithmetic as a graph, traced from its torch modules."""
