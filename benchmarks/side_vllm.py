"""Times the sampling of a step in vLLM's build for CPUs. Run by step.py, in the peer's own environment."""

import json
import sys
import time

from vllm import LLM, SamplingParams
from workloads import MODEL, WORKLOADS, report


def main(workload: str, steps: int, precision: str) -> None:
    work = WORKLOADS[workload]
    dtype = {"fp32": "float32", "bf16": "bfloat16"}[precision]
    engine = LLM(MODEL, dtype=dtype, enforce_eager=True, enable_prefix_caching=True, max_model_len=1024)
    drawing = SamplingParams(n=work.group_size, max_tokens=work.reply_tokens, ignore_eos=True, logprobs=0)
    seconds = []
    for step in range(steps):
        chats = [work.start(step * work.problems + index)[1].chat for index in range(work.problems)]
        engine.reset_prefix_cache()  # as after an update of the weights
        start = time.perf_counter()
        engine.chat(chats, drawing, use_tqdm=False)
        seconds.append(time.perf_counter() - start)
    report(seconds=seconds)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
