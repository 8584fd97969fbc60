# Trains a model to give one-sentence explanations, which a larger model judges. It is meant for a GPU.
# Run it with: grpo train examples/judge.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/judge

data:
  train: explanations/train.jsonl
  eval_fraction: 0.25
  prompt_column: question
  system_prompt: Answer in one short sentence that a child could follow.

rewards:
  - {fn: length, weight: 0.5, args: {max_tokens: 40, margin: 20}}
  - fn: judge
    only_if: length # the judge is not called for answers that are far too long
    args:
      model: Qwen/Qwen2.5-1.5B-Instruct # the run serves this model; add base_url to use a server instead
      verdict: probability
      rubric: |
        Question: {prompt}
        Reference: {answer}
        Response: {completion}
        Does the response give the same reason as the reference, in plain words?

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  learning_rate: 1e-4
  beta: 0.04 # keeps the policy near the starting model, which makes it harder to exploit the judge
  num_generations: 8
  max_completion_length: 64
  max_steps: 30
  eval_steps: 10
  save_steps: 10
  save_total_limit: 2

rollout: {completions_per_step: 32}
