# The main setting of C3 (Chen et al., arXiv:2603.06859), for a GPU with 80 GB or more.
# With 80 GB, Adam's state waits in the host's memory, which should be 64 GB or more.
# It needs `espalier data prepare math-train math500 aime25 cmath gsm8k`.
model:
  name: Qwen/Qwen3-4B-Instruct-2507
  precision: bf16

env:
  name: math
  data: prepared:math-train

team: a2

rollout:
  problems: 32
  group_size: 8
  max_tokens: 512
  context: 3072  # a prompt of 2,560 tokens, and a reply
  temperature: 0.7
  top_p: 0.8
  top_k: 20

sampler:
  name: auto  # vLLM where it is installed. Without it, expect the same learning and slower sampling.

credit:
  name: c3
  fanout: [2, 4]
  normalize: group

critic:  # for credit=mappo
  name: jhu-clsp/mmBERT-base
  lr: 5.0e-5
  max_tokens: 2560
  warmup: 64

loss:
  clip_low: 0.2
  clip_high: 0.2
  kl: 0.01
  kl_target: 0.1

optim:
  lr: 1.0e-6
  betas: [0.9, 0.95]
  schedule: cosine
  warmup: 35
  final_fraction: 0.1
  minibatch_size: 256
  micro_batch_tokens: 16384
  checkpointing: true

eval:
  data: prepared:math500
  temperature: 0
  every: 59
  suites:
    MATH500: {data: "prepared:math500", temperature: 0}
    AIME25: {data: "prepared:aime25", temperature: 0, in_average: false}
    CMATH: {data: "prepared:cmath", temperature: 0}
    GSM8K: {data: "prepared:gsm8k", temperature: 0}

run:
  steps: 1172  # five passes over 7,500 problems
  save_every: 59

sweep:
  credit.name: [c3, magrpo, mappo]
  run.seed: [0, 1, 2, 3, 4]
