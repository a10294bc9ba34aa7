model: {name: ../format-1/base, lora: {rank: 1, last_layers: 1, targets: [v_proj]}}
task: {prompt: Pick., actions: [left, right, stay]}
online-sdft: {learning_rate: 0.05, warmup: 1}
