"""A household errand by tool calls, after ALFWorld (Shridhar et al., 2021), for `credit.py`.

The agent must find a thing, treat it at the right place, and put it away. It writes its calls freely, sees
the whole history, and earns 1 only if all is done in time. The environment gives no key for its state.
"""

import json
from random import Random
from typing import Literal

import espalier
from espalier.chat.tool_calls import ToolCall, render_tool_call
from espalier.envs.tool_env import tools_of

THINGS = ["apple", "bowl", "cup", "egg", "fork", "jar", "pan", "plate", "potato", "spoon", "tomato", "tray"]
STORES = ["shelf", "table", "drawer", "basket"]
TREATMENTS = {"clean": "sink", "hot": "stove", "cold": "fridge"}
PLACES = [*STORES, *TREATMENTS.values()]
CALLS = 12


class Household(espalier.ToolEnv):
    baselines = ("random",)

    def generate(self, seed):
        draw = Random(seed)
        source, target = draw.sample(STORES, 2)
        quality, start = draw.choice(list(TREATMENTS)), draw.choice(PLACES)
        return {"thing": draw.choice(THINGS), "from": source, "to": target, "make": quality, "at": start}

    def start(self, problem):
        self.task = task = problem.content
        self.place, self.lies_at, self.quality, self.calls = task["at"], task["from"], "plain", 0
        errand = f"Put a {task['make']} {task['thing']} on the {task['to']}. Look on the {task['from']}."
        return f"{errand} {self._sight()}"

    @espalier.tool
    def go(self, place: Literal[tuple(PLACES)]):
        """Walk."""
        self.place = place
        return self._after_call()

    @espalier.tool
    def take(self):
        """Pick up."""
        self.lies_at = None if self.lies_at == self.place else self.lies_at
        return self._after_call()

    @espalier.tool
    def use(self):
        """Treat."""
        for quality, place in TREATMENTS.items():
            self.quality = quality if self.place == place and not self.lies_at else self.quality
        return self._after_call()

    @espalier.tool
    def put(self):
        """Put down."""
        self.lies_at = self.lies_at or self.place
        return self._after_call()

    def answer(self, reply):
        return espalier.Outcome(0.0, success=False)

    def cut_short(self):
        return espalier.Outcome(0.0, success=False)

    def snapshot(self):
        return self.place, self.lies_at, self.quality, self.calls

    def restore(self, snapshot):
        self.place, self.lies_at, self.quality, self.calls = snapshot

    def scripted(self, player, observation, rng):
        """`hasty` has a bad habit: with the thing in hand, it often goes to put it away untreated."""
        call = self._right_call(is_hasty=player == "hasty" and rng.random() < 0.5)
        if player == "random" or (player == "hasty" and rng.random() < 0.2):
            call = rng.choice([*PLACES, "take", "use", "put"])
        return _call(call) if player in ("random", "hasty", "expert") else None

    def _right_call(self, is_hasty):
        if self.lies_at:
            place, call = self.lies_at, "take"
        elif self.quality != self.task["make"] and not is_hasty:
            place, call = TREATMENTS[self.task["make"]], "use"
        else:
            place, call = self.task["to"], "put"
        return call if self.place == place else place

    def _sight(self):
        where = f"on the {self.lies_at}" if self.lies_at else "in hand"
        return f"At the {self.place}, {self.quality} {where}."

    def _after_call(self):
        self.calls += 1
        is_done = (self.lies_at, self.quality) == (self.task["to"], self.task["make"])
        if is_done or self.calls == CALLS:
            return espalier.Outcome(float(is_done), success=is_done)
        return self._sight()


def _call(name):
    return render_tool_call(ToolCall("go", {"place": name}) if name in PLACES else ToolCall(name, {}))


WORDS = " ".join(["Put a Look on the At, plain in hand.", *THINGS, *PLACES, *TREATMENTS])
TEXTS = [WORDS, "At", *map(_call, [*PLACES, "take", "use", "put"])]
PHRASES = [
    *('<tool_call>\n{"name": "', '", "arguments": {"place": "', '"}}\n</tool_call>'),
    '", "arguments": {}}\n</tool_call>',
    *(json.dumps(tool.schema["function"], separators=(",", ":")) for tool in tools_of(Household).values()),
]
"""What never varies is one token each, which leaves a call with four or six."""
