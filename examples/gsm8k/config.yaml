# Grade-school maths. Give the problems on the command line, as a file or a hub data set (the `hub` extra):
#   env.data=train.jsonl
#   env.data=hf:openai/gsm8k/main
# This model solves few of them. It checks a set-up on a CPU; set model.name to a larger one for results.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: prompts
  system: 'Solve the problem step by step. End with "#### " and the number.'
  template: "{question}"
  rewards:
    - reward.py:correct
    - {name: "reward.py:well_formed", weight: 0.2}

rollout:
  problems: 4
  group_size: 8
  max_tokens: 192
  temperature: 1.0

optim:
  lr: 1.0e-5

run:
  steps: 20

eval:
  fraction: 0.02
  episodes: 32
  every: 10
