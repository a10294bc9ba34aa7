"""`flat`: memory over 1,000 steps of a tiny model. `cap`: SmolLM2 under a limit that its batch exceeds.
`plan`: the peak that `check` plans against the process's own, over two steps. Settings may follow it.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import espalier
from espalier.base.memory import GB, peak_bytes
from espalier.trace.tokens import Tokens

from support.runs import metrics, tiny_config

CAP_GB = 4.2


def flat(folder: Path) -> None:
    settings = {"env__free_text": True, "rollout__history": "full", "optim__lr": 1e-6}
    espalier.train(tiny_config(run__steps=1000, eval__episodes=8, eval__every=50, **settings), out=folder)
    peaks = {row["step"]: round(1000 * row["peak_memory_gb"], 1) for row in metrics(folder)}
    print("Peak MB by step:", {step: peaks[step] for step in (1, 100, 250, 500, 750, 1000)})


def step(folder: Path, out: str, *settings: str) -> None:
    """It samples as any step does, and learns from the replies of the first run in the folder.

    Under a limit the sampler's batches have other shapes, and their rounding could change a reply.
    """
    stored = folder / "replies.json"
    with espalier.Trainer(folder / "config.yaml", settings, out=folder / out) as trainer:
        credit = trainer.advantages(trainer.rollout())
        if not stored.exists():
            stored.write_text(json.dumps([[[*d.context], [*d.tokens], value] for d, value in credit.items()]))
        replies = enumerate(json.loads(stored.read_text()))
        trainer.update(
            {
                espalier.Decision(id=f"0/replayed{number}/1", context=Tokens(context), tokens=tokens): value
                for number, (context, tokens, value) in replies
            }
        )


def cap(folder: Path, *settings: str) -> None:
    """After one step, Adam's first moment is a tenth of the gradient."""
    config = {
        "env": {"name": f"{Path(__file__).with_name('workloads.py')}:SharedPrompt"},
        "model": {"device": "cpu", "precision": "fp32"},
        "rollout": {"problems": 4, "group_size": 8, "max_tokens": 32, "ignore_eos": True},
        "optim": {"micro_batch_tokens": 4096, "max_grad_norm": None},
        "eval": {"episodes": 0},
        "run": {"steps": 1},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    gradients = []
    for name, limit in {
        "free": resource.getrlimit(resource.RLIMIT_DATA)[1],
        "capped": int(CAP_GB * 1e9),
    }.items():
        subprocess.run(
            [sys.executable, __file__, "step", name, *settings, "--folder", folder],
            check=True,
            preexec_fn=lambda limit=limit: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        )
        print(f"{name}: peak {metrics(folder / name)[0]['peak_memory_gb']:.2f} GB", flush=True)
        state = load_file(folder / name / "checkpoints/step-1/optimizer.state")
        gradients.append({key: 10 * value for key, value in state.items() if key.endswith("/exp_avg")})
    free, capped = gradients
    largest = max((free[key] - capped[key]).abs().max().item() for key in free)
    error, size = (
        sum(t.double().square().sum() for t in ts) ** 0.5
        for ts in ((free[k] - capped[k] for k in free), free.values())
    )
    print(f"The gradients differ by at most {largest:.1e}, and by {error / size:.1e} of their norm.")


def plan(folder: Path, *settings: str) -> None:
    """The second step is the first to hold Adam's moments. Each has more tokens than one pass takes."""
    config = {
        "env": {"name": f"{Path(__file__).with_name('workloads.py')}:SharedPrompt"},
        "model": {"device": "cpu", "precision": "fp32"},
        "rollout": {"problems": 2, "group_size": 8, "max_tokens": 16, "context": 320, "ignore_eos": True},
        "optim": {"micro_batch_tokens": 384},
        "eval": {"episodes": 0},
        "run": {"steps": 2},
    }
    report = espalier.check_memory(config, settings, gpus=0)
    print(report, flush=True)
    espalier.train(config, settings, out=folder)
    (planned,), measured = report.plans.values(), peak_bytes()
    static = sum(planned.learning[part] for part in ("weights", "gradients", "optimiser", "processes"))
    print("Tokens learnt from:", [row["tokens/learner"] for row in metrics(folder)])
    print(f"Measured: {measured / GB:.2f} GB")
    for name, size in {"Planned": planned.peak, "Without the passes": static}.items():
        print(f"{name}: {size / GB:.2f} GB ({size / measured - 1:+.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("flat", "cap", "plan", "step"), help="step is what cap starts")
    parser.add_argument("settings", nargs="*", help="for cap and plan, each as key=value")
    parser.add_argument("--folder", help="where to write, in place of a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        checks = {"flat": flat, "cap": cap, "plan": plan, "step": step}
        checks[options.check](Path(options.folder or temporary), *options.settings)
