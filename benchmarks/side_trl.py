"""Times GRPO steps of TRL. Run by step.py, in the peer's own environment."""

import json
import os
import sys
import tempfile
import time

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import LEARNING_RATE, MODEL, WORKLOADS, Reply, Workload, report, scatter


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args, **kwargs) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args, **kwargs) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


def play_turns(workload: Workload, prompts: list[str], trainer: GRPOTrainer) -> dict[str, list]:
    """One merged row per episode. As in TRL's own tool loop, each turn generates from the whole history."""
    tokenizer = trainer.processing_class

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def render(observation) -> str:
        text = tokenizer.apply_chat_template(observation.chat, tokenize=False, add_generation_prompt=True)
        return text + observation.prefill

    envs, observations = zip(*(workload.start(int(index)) for index in prompts), strict=True)
    first = [encode(render(observation)) for observation in observations]
    rest, mask = [[] for _ in envs], [[] for _ in envs]
    for _ in range(workload.turns):
        rows = [{"input_ids": a + b} for a, b in zip(first, rest, strict=True)]
        batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(trainer.model.device)
        with torch.no_grad():
            output = trainer.model.generate(**batch, generation_config=trainer.generation_config)
        for row, reply in enumerate(output[:, batch["input_ids"].shape[1] :].tolist()):
            seen = envs[row].step(Reply(observations[row].prefill + tokenizer.decode(reply))).observation
            # The template puts a default system message before a lone turn; keep what follows it.
            bridge = encode("<|im_end|>" + render(seen).split("<|im_end|>", 1)[1]) if seen else []
            rest[row] += reply + bridge
            mask[row] += [1] * len(reply) + [0] * len(bridge)
    return {"prompt_ids": first, "completion_ids": rest, "logprobs": None, "env_mask": mask}


def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [scatter(str(ids)) for ids in completion_ids]


def main(workload: str, precision: str, micro_batch: int, steps: int, device: str) -> None:
    """`precision` is fp32, mixed (bf16 autocast over fp32 weights) or bf16 (bf16 weights)."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    work, clock = WORKLOADS[workload], Clock()
    indices = range(work.problems * steps)
    one_turn = work.turns == 1
    prompts = [work.start(index)[1].chat if one_turn else str(index) for index in indices]
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            use_cpu=device == "cpu",
            bf16=precision == "mixed",
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work.problems * work.group_size // micro_batch,
            num_generations=work.group_size,
            max_completion_length=work.reply_tokens,
            generation_kwargs={"min_new_tokens": work.reply_tokens},
            learning_rate=LEARNING_RATE,
            optim="adamw_torch_fused",
            max_steps=steps,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
            reward_funcs=reward,
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=AutoTokenizer.from_pretrained(MODEL),
            callbacks=[clock],
            rollout_func=None if one_turn else lambda prompts, trainer: play_turns(work, prompts, trainer),
        ).train()
    on_gpu = {"gpu_gb": torch.cuda.max_memory_allocated() / 1e9} if device == "cuda" else {}
    report(seconds=clock.seconds, **on_gpu)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
