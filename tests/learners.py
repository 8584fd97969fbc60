"""Running a real learner without Ray."""

import itertools
import random
from dataclasses import dataclass, field, replace

import torch
from transformers import TrainerCallback

from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection
from actors.learning.trainer import Learner
from actors.model.loading import ModelSource
from actors.types import Candidates, Completion, Prompt, Sample
from tests.tiny import BOS, EOS, VOCABULARY, make_tokenizer, plain_logprobs

LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
MAX_TOKENS = 12
TIMES = ("time/learner", "time/reference")
# Plain gradient descent, so that two trainers with equal gradients stay equal.
OPTIONS = {
    "num_generations": 4,
    "max_completion_length": MAX_TOKENS,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
}


@dataclass
class Gradients(TrainerCallback):
    steps: list = field(default_factory=list)

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append(flat_gradient(model))


def flat_gradient(model):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trainable])


def assert_same_gradient(actual, expected, tolerance=1e-4):
    assert expected.norm() > 1e-3
    assert (actual - expected).norm() <= tolerance * expected.norm()


class Harness:
    """Keeps each step's metrics and, unless sharded, its gradient, and the weights before and after each batch."""

    def __init__(
        self, model, folder, lora=None, adapter=None, steps=1, tokens=40, resume_from=None, strategy="ddp", **options
    ):
        self.folder, self.metrics, self.seconds, self.published, self.gradients = folder, [], [], [], []
        self.checkpoints = folder
        self._saves, self._strategy = options.pop("save", False), strategy
        source, on_gpu = ModelSource(str(model), adapter and str(adapter)), options.pop("on_gpu", False)
        section, frozen = lora and LoraSection(**lora), options.pop("freeze", ())
        spec = LearnerSpec(
            source, section, LearnerOptions(**OPTIONS | options), steps, folder, tokens, on_gpu, resume_from, strategy
        )
        self.learner = Learner(replace(spec, freeze=frozen), make_tokenizer())
        self.model = self.learner.model

    def run(self, *batches):
        if not self.published:
            self.learner.start()
            if self._strategy == "ddp":
                self.before_each_update(lambda: self.gradients.append(flat_gradient(self.model)))
            self._publish()
        for batch in batches:
            for step in self.learner.train_on(batch):
                self.seconds.append({name: step[name] for name in TIMES})
                self.metrics.append({name: value for name, value in step.items() if name not in TIMES})
            if self._saves:
                self.learner.snapshot().write(self.checkpoints)
            self._publish()
        return self

    def before_each_update(self, action):
        self.learner.optimizer.optimizer.register_step_pre_hook(lambda *_: action())

    def _publish(self):
        folder = self.folder / f"published-{len(self.published)}"
        folder.mkdir(parents=True)
        list(self.learner.write_weights(folder))
        self.published.append(folder)


def sample_of(prompt, ids, advantage=1.0):
    reason = "stop" if ids[-1] == EOS else "length"
    return Sample(Completion(Prompt(prompt), ids, (0.0,) * len(ids), (True,) * len(ids), reason), advantage)


def random_samples(groups=3, size=4, seed=0):
    """Unequal prompts and completions. Some end on EOS and some are cut off."""
    rng, samples = random.Random(seed), []

    def tokens(count):
        return tuple(rng.randrange(3, VOCABULARY) for _ in range(count))

    for group in range(groups):
        prompt = (BOS, *tokens(4 + 5 * group))
        for number in range(size):
            ids = tokens(MAX_TOKENS) if number == group else (*tokens(rng.randrange(MAX_TOKENS - 1)), EOS)
            samples.append(sample_of(prompt, ids, rng.uniform(-1.5, 1.5)))
    return samples


def candidate_lists(completion):
    ids = iter(completion.candidates.ids)
    return [list(itertools.islice(ids, count)) for count in completion.candidates.counts]


def with_candidates(samples, seed=0):
    """Each token gets up to 9 others as candidates. They differ even where two samples are equal."""
    rng, result = random.Random(seed), []
    for sample in samples:
        candidates = Candidates()
        for token in sample.completion.ids:
            candidates.append(list({token, *rng.sample(range(VOCABULARY), rng.randrange(10))}))
        result.append(replace(sample, completion=replace(sample.completion, candidates=candidates)))
    return result


def plain_logprobs_among_candidates(model, completion, temperature=1.0):
    prompt, ids = completion.prompt.ids, completion.ids
    if not completion.candidates:
        return plain_logprobs(model, prompt, ids, temperature)
    logits = model(input_ids=torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / temperature
    rows = zip(logits, ids, candidate_lists(completion), strict=True)
    return torch.stack([row[token] - row[candidates].logsumexp(0) for row, token, candidates in rows])


@torch.no_grad()
def as_sampled_by(model, samples, temperature=1.0, noise=0.0):
    """The samples with this model's log-probabilities as the sampler's."""
    generator, result = torch.Generator().manual_seed(0), []
    for sample in samples:
        logprobs = plain_logprobs_among_candidates(model, sample.completion, temperature)
        logprobs += noise * torch.randn(logprobs.shape, generator=generator)
        result.append(replace(sample, completion=replace(sample.completion, logprobs=tuple(logprobs.tolist()))))
    return result
