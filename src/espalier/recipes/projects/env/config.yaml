# Teach a model that the signs in a corridor lie. Try it yourself with: espalier env play config.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

chat:
  template: false  # the observation is a sentence for the model to finish

env:
  name: corridor.py:Corridor
  moves: 6

rollout:
  problems: 8
  group_size: 16
  history: state

credit:
  name: state  # compares the moves that were made in the same room; `grpo` compares only whole episodes

loss:
  entropy: 0.1  # keeps it trying both ways

optim:
  lr: 1.0e-5  # with model.lora, take ten times this

run:
  steps: 30

eval:
  episodes: 32
  every: 10
