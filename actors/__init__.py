"""The three kinds of actor (generation, scoring, learning) and the few types that pass between them."""
