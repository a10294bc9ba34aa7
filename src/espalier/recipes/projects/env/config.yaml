# Teach a model that the signs in a corridor lie. Try it yourself with: espalier env play config.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: corridor.py:Corridor
  moves: 6

rollout:
  problems: 4
  group_size: 16
  history: state

optim:
  lr: 2.0e-5

run:
  steps: 20

eval:
  episodes: 32
  every: 10
