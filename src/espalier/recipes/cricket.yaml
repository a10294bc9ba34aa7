# The published per-ball curriculum of CaptainRL, for a GPU with 80 GB or more.
# The model, the adapter's rank, the stages and their token budgets are theirs. The rest is ours.
model:
  name: Qwen/Qwen3-4B-Instruct-2507
  lora: {rank: 64, alpha: 128}

env:
  name: cricket

rollout:
  problems: 2
  group_size: 8
  max_tokens: 192
  history: full

sampler:
  name: auto  # vLLM where it is installed. Without it, expect the same learning and slower sampling.

optim:
  lr: 1.0e-5
  checkpointing: true

eval:
  data: pack:easy:64
  every: 25
  suites:  # score them with rollout.history=state, or a context that holds 20 overs
    20 overs: {data: "pack:medium:200"}

stages:
  warmup: {env.overs: 3, run.steps: 30, rollout.context: 16000, eval.episodes: 0}
  main: {env.overs: 5, run.steps: 100, rollout.context: 24000}
