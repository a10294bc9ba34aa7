# The published per-over setting of CaptainRL: one decision an over, scored by playing on from it.
# It is for a GPU with 80 GB or more. The model, the adapter and the two stages of 70 steps are theirs. The rest is ours.
model:
  name: Qwen/Qwen3.5-4B
  lora: {rank: 16, alpha: 32}

chat:
  options: {enable_thinking: false}

env:
  name: cricket
  variant: per_over

rollout:
  problems: 4
  group_size: 1
  max_tokens: 192
  history: state
  fork_rate: 0.25
  fork_size: 8
  playout: heuristic

sampler:
  name: auto  # vLLM where it is installed. Without it, expect the same learning and slower sampling.

credit:
  name: fork
  between_forks: zero

optim:
  lr: 1.0e-5
  checkpointing: true

eval:
  data: pack:medium:64

run:
  steps: 70

stages:
  short: {env.overs: 5}
  main: {env.overs: 20}
