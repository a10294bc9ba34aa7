model:
  name: ../base
  revision: null
  device: auto
  precision: auto
  path: auto
  lora: null
  freeze:
  - embeddings
chat:
  template: false
  options: {}
env:
  name: sokoban
  data: null
  size: 6
  boxes: 1
  min_solution: 1
  max_solution: null
  view: relative
  symbols:
    wall: '#'
    floor: _
    target: O
    box: X
    box_on_target: √
    player: P
    player_on_target: S
  protocol: choice
  max_actions: 4
  max_turns: 5
  actions_per_turn: 2
  think: true
  format_penalty: -0.1
  reward: sparse
  shaping: 0.0
  max_states: 200000
rollout:
  problems: 2
  group_size: 4
  max_tokens: 256
  temperature: 1.0
  top_k: null
  top_p: 1.0
  ignore_eos: false
  history: state
  context: null
  max_turns: 1000
  player: null
  fork_turns:
  - 3
  fork_rate: 0.0
  fork_size: 2
  fork_depth: 1
  timeout: 300.0
  concurrency: 512
sampler:
  max_rows: 256
  batch_tokens: 1024
  cache_gb: null
credit:
  name: grpo
  scale: true
filter:
  name: none
  include_zero: true
  rescale: none
  patience: 5
loss:
  name: clipped
  average: token
  kl: 0.0
  entropy: 0.05
  mask_truncated: false
  clip_low: 0.2
  clip_high: 0.28
optim:
  lr: 5.0e-05
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  schedule: linear
  warmup: 5
  final_fraction: 0.0
  max_grad_norm: 1.0
  minibatches: 1
  epochs: 1
  micro_batch_tokens: null
  checkpointing: false
eval:
  episodes: 32
  every: 0
  data: null
  fraction: null
  temperature: 0.5
  seed: 0
  banks: 1
  exclude: true
guards:
  validity:
    action: rollback
    metric: env/valid
    limit: 0.5
    patience: 5
  entropy:
    action: rollback
    metric: entropy
    limit: 0.1
    patience: 5
  kl:
    action: rollback
    metric: kl_to_previous
    limit: 1.0
    patience: 3
  length:
    action: warn
    metric: reply_tokens
    limit: 3.0
    patience: 5
  reward_variance:
    action: rollback
    metric: group_std
    limit: 0.1
    patience: 10
  validation:
    action: rollback
    metric: eval/score
    limit: 0.5
    patience: 2
  non_finite: rollback
  max_rollbacks: 3
  rate_factor: 0.3
  max_failed: 0.5
diagnostics:
  kl: true
  information_every: 0
  information_pairs: 64
run:
  steps: 2
  seed: 0
  save_every: 0
  time_limit: null
  memory_gb: null
  trace_every: 1
  trackers: []
cluster:
  learners: 1
provenance:
  versions:
    python: 3.11.7
    espalier-rl: 0.1.0
    torch: 2.13.0+cpu
    transformers: 5.27.1
    peft: 0.22.0
  inputs:
    the validation problems: 11f6b3e12f71baf8
    model.safetensors of model.name: 11288:8ce656ed
