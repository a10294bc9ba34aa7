# Gymnasium's FrozenLake, with each move a choice among four names. Needs the `gym` extra.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: gym
  id: FrozenLake-v1
  options:
    is_slippery: false
    desc: [SFF, FFH, FFG]  # small enough that an untrained model sometimes reaches the goal
  actions: [left, down, right, up]
  system: Cross the ice (F) to the goal (G) and avoid the holes (H). You are on the red cell. Name your move.
  max_turns: 12

rollout:
  problems: 2
  group_size: 16
  max_tokens: 8
  temperature: 1.0
  history: state

optim:
  lr: 5.0e-5

run:
  steps: 20

eval:
  episodes: 64
  every: 10
