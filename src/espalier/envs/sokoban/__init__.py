"""Sokoban, with the rules and the turn protocol of RAGEN, which builds on gym-sokoban."""

from espalier.envs.sokoban.env import Sokoban

__all__ = ["Sokoban"]
