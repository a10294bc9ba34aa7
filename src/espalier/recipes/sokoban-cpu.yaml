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
  problems: 8
  group_size: 16
  history: state

loss:
  entropy: 0.05

optim:
  lr: 5.0e-5
  schedule: linear
  warmup: 5

eval:
  episodes: 512
  temperature: 0.5

run:
  steps: 100
