# The same curriculum for a GPU with 24 GB. Its calls are constrained, as it seldom writes valid ones.
extends: cricket

model:
  name: Qwen/Qwen3-0.6B

chat:
  options: {enable_thinking: false}

rollout:
  constrain_tools: required
