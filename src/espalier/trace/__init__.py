"""The record of what was played, its files, and the token trie derived from it."""
