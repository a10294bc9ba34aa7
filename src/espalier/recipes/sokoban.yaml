# GRPO on Sokoban, after RAGEN, for a GPU with 80 GB. Only the reward differs from `sokoban-published`.
model:
  name: Qwen/Qwen2.5-3B-Instruct

env:
  name: sokoban

rollout:
  problems: 8
  group_size: 16
  temperature: 1.0
  max_tokens: 400
  context: 3600
  history: full

sampler:
  name: auto  # vLLM where it is installed. Without it, expect the same learning and slower sampling.

filter:
  name: softmax_top_p
  p: 0.9
  include_zero: true

loss:
  name: clipped
  clip_low: 0.2
  clip_high: 0.28
  entropy: 0.001

optim:
  lr: 1.0e-6
  minibatches: 4  # of about 32 episodes
  micro_batch_tokens: 4096
  checkpointing: true

eval:
  episodes: 256
  banks: 4
  temperature: 0.5
  every: 10

run:
  steps: 80
  save_every: 40
