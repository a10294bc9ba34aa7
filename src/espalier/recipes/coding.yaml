# The published settings of Lego-RL. They need tasks in env.data and eval.data, and 24 GPUs with 80 GB or more:
#   cluster.pools=separate cluster.learners=16 cluster.sequence_parallel=8 cluster.samplers=2
#   sampler.name=vllm sampler.tensor_parallel=4
# Also add cluster.address, and model.replay_routing=true as published.
model:
  name: Qwen/Qwen3.5-35B-A3B

chat:
  tool_format: qwen3_coder

env:
  name: coding
  harness: openhands
  agent_timeout: 2400
  eval_agent_timeout: 4800

rollout:
  problems: 64
  group_size: 8
  temperature: 1.0
  context: 200000
  max_tokens: 170000
  max_turns: 200
  concurrency: 32

sampler:
  name: auto  # vLLM where it is installed. Without it, expect the same learning and slower sampling.

loss:
  name: gspo
  average: episode
  clip_low: 3.0e-4
  clip_high: 4.0e-4
  kl: 0.001

optim:
  lr: 1.0e-6
  checkpointing: true

eval:
  temperature: 0.7
  every: 10

run:
  save_every: 10
