# A small model learns to captain five-over matches from the reward alone, on two CPU cores.
# It sees a few words of the state and answers with one, so its scores do not compare with those of `cricket`.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze: [embeddings]

chat:
  template: false

env:
  name: cricket
  overs: 5
  variant: per_over
  protocol: choice

rollout:
  problems: 64
  group_size: 6
  history: state

credit:
  name: state
  scale: false  # luck decides much, and a divisor would teach it to take undue risks
  discount: 1
  episode_weight: 0.1

loss:
  entropy: 0.005

optim:
  lr: 3.0e-5
  betas: [0.9, 0.99]
  schedule: linear
  warmup: 3

eval:
  data: pack:easy
  temperature: 0.5

run:
  steps: 30
  trace_every: 10
