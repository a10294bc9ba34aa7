"""Makes the group, the turns or the prompt ten times as large, and sets the cost against the work."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig
from workloads import MODEL, QUESTIONS, report, scatter

import espalier
from espalier.trace.trie import build_trie

BASE = {"rollout.group_size": 4, "env.turns": 1, "env.questions": 6}
CASES = {
    "base": {},
    "group x10": {"rollout.group_size": 40},
    "turns x10": {"env.turns": 10},
    "prompt x10": {"env.questions": 60},
}


class TalkSettings(espalier.EnvSettings):
    turns: int
    questions: int


class Talk(espalier.Env):
    Settings = TalkSettings

    def reset(self, problem):
        self.turns = 0
        return espalier.Observation(" ".join(QUESTIONS[n % 4] for n in range(self.settings.questions)))

    def step(self, reply):
        self.turns += 1
        more = espalier.Observation("Go on.") if self.turns < self.settings.turns else None
        return espalier.Outcome(scatter(reply.text), more)


def one_case(name: str) -> None:
    config = {
        "env.name": Talk,
        "rollout": {"problems": 1, "max_tokens": 16, "ignore_eos": True},
        "eval.episodes": 0,
        "diagnostics.kl": False,
        "run.steps": 2,
    }
    with tempfile.TemporaryDirectory() as folder:
        espalier.train(config, BASE | CASES[name], out=folder)
        row = json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])
        (tree,) = espalier.read_trees(Path(folder) / "traces/step-000002.parquet")
    trie, model = build_trie(tree.decisions), AutoConfig.from_pretrained(MODEL)
    pairs = sum(sum(range(branch.start + 1, len(branch.path) + 1)) for branch in trie.branches)
    width, keys = model.hidden_size, model.num_key_value_heads * model.head_dim
    layer = (
        width * (2 * width + 2 * keys + 3 * model.intermediate_size) * len(trie.tokens) + 2 * width * pairs
    )
    work = model.num_hidden_layers * layer + width * model.vocab_size * sum(map(len, trie.readouts))
    report(tokens=len(trie.tokens), work=work, seconds=row["seconds"])


def main() -> None:
    base = None
    for name in CASES:
        output = subprocess.run([sys.executable, __file__, name], check=True, stdout=subprocess.PIPE).stdout
        case = json.loads(output)
        base = base or case
        growth = ", ".join(f"{key} x{case[key] / base[key]:.2f}" for key in case)
        print(
            f"{name}: {case['tokens']} tokens, {case['seconds']:.1f} s, {case['peak_gb']:.1f} GB; {growth}",
            flush=True,
        )


if __name__ == "__main__":
    one_case(sys.argv[1]) if len(sys.argv) > 1 else main()
