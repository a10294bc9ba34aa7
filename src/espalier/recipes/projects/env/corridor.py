"""A small game to start from: walk along a corridor to the door."""

from random import Random

from espalier import Env, EnvSettings, Observation, Outcome


class CorridorSettings(EnvSettings):
    rooms: int = 20
    moves: int = 6


class Corridor(Env):
    Settings = CorridorSettings  # the keys of the config's `env` section
    baselines = ("random",)

    def generate(self, seed):
        """A problem is any JSON value. Equal problems are kept apart between training and validation."""
        rng = Random(seed)
        start = rng.randrange(self.settings.rooms)
        return {"start": start, "door": start + rng.choice([-4, -3, -2, -1, 1, 2, 3, 4])}

    def reset(self, problem):
        self.place, self.door = problem.content["start"], problem.content["door"]
        self.moves_left = self.settings.moves
        return self.look()

    def step(self, reply):
        self.place += {"east": 1, "west": -1}.get(reply.text, 0)
        self.moves_left -= 1
        arrived = self.place == self.door
        if arrived or not self.moves_left:
            return Outcome(reward=float(arrived), success=arrived)
        return Outcome(reward=0.0, observation=self.look())

    def look(self):
        # The sign points the wrong way, so the model has something to find out.
        sign = "west" if self.door > self.place else "east"
        # The text is alike in many rooms, so `state` says which turns can be compared.
        return Observation(f"The sign says {sign}. I walk", choices=["east", "west"], state=self.place)

    # Optional. Without these two, a fork replays the episode from its start.
    def snapshot(self):
        return self.place, self.moves_left

    def restore(self, snapshot):
        self.place, self.moves_left = snapshot
