# The demo: a small model learns Sokoban from the sparse reward on two CPU cores.
# The relative view does part of the thinking, so its scores do not compare with those of `sokoban`.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze: [embeddings]

chat:
  template: false

env:
  name: sokoban
  view: relative
  protocol: choice
  reward: sparse

rollout:
  problems: 12
  group_size: 12  # cheap, as the episodes of a board pass through the same few states
  history: state

credit:
  name: state  # compares the moves that were made in the same state
  per_state: true
  episode_weight: 0.3

loss:
  entropy: 0.2

optim:
  lr: 4.0e-5
  betas: [0.9, 0.99]
  schedule: linear
  warmup: 5

eval:
  episodes: 512
  temperature: 0.5

run:
  steps: 110
  save_every: 50
