"""Any Gymnasium environment whose actions are text or discrete."""

from espalier.envs.gym.env import Gym

__all__ = ["Gym"]
