"""The child of harness.run_vllm: an ordinary user of vLLM, which reads job.json and writes answers.json."""

import json
import runpy
from pathlib import Path


def main():
    from vllm import LLM, SamplingParams

    job = json.loads(Path("job.json").read_text())
    llm = LLM(**job["engine"])
    greedy = SamplingParams(
        temperature=0, max_tokens=job["new_tokens"], ignore_eos=True, logprobs=20, detokenize=False
    )
    rounds = []

    def answer_of(output):
        [completion] = output.outputs
        likeliest = [[(token, each.logprob) for token, each in step.items()] for step in completion.logprobs]
        return output.prompt_token_ids, list(completion.token_ids), likeliest, output.num_cached_tokens

    def generate(**keywords):
        prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
        outputs = llm.generate(prompts, **{"sampling_params": greedy, "use_tqdm": False} | keywords)
        rounds.append([answer_of(output) for output in outputs])

    path, name = job["scenario"]
    result = runpy.run_path(path)[name](llm, generate)
    Path("answers.json").write_text(json.dumps({"rounds": rounds, "result": result}))


if __name__ == "__main__":
    main()
