"""Loading a policy, and its forward pass over a trie."""
