"""Reinforcement learning for language-model agents, on forkable trees of rollouts."""
