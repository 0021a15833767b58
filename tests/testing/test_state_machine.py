"""Random stacks through steps, bad batches, checkpoints and changes of backend, beside PyTorch."""

import tempfile

import torch
from hypothesis import assume, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import stepfn as sf
from stepfn import testing
from strategies import OPTIMIZERS, batches, loss_fn, models, poisoned, stacks
from support import assert_holds, running_on

GOOD = batches(sizes=(4, 4), dtype=torch.float64, may_be_empty=False)


class Training(RuleBasedStateMachine):
    @initialize(
        model=models(dropout=False, batch_norm=False, dtype=torch.float64),
        stack=stacks(policy="fp32", schedule="constant", active=False, noisy=False),
    )
    def start(self, model, stack):
        assume(stack.optimizer != "muon")  # whose bf16 steps turn rounding into more
        self.model, self.stack, self.updates, self.skipped = model, stack, 0, 0
        _, theirs, options = OPTIMIZERS[stack.optimizer]
        self.optimizer = theirs([p for p in model.parameters() if p.requires_grad], **options)
        self.state = stack.build().init(model)
        self.change_backend("eager", donate=False)

    @rule(name=st.sampled_from(["eager", "blind"] * 4 + ["aot_eager"]), donate=st.booleans())
    def change_backend(self, name, donate):
        with running_on(name) as backend:
            self.name, self.step = name, sf.compile(self.stack.build(), backend, donate=donate)

    def call(self, batch):
        with running_on(self.name):
            self.state, _ = self.step(self.state, batch)

    @rule(batch=GOOD, data=st.data())
    def train(self, batch, data):
        self.call(batch if self.name == "aot_eager" else data.draw(testing.splits(batch)))
        self.optimizer.zero_grad()
        loss = loss_fn(self.model, batch)
        (loss.total / loss.weight).backward()
        if self.stack.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.stack.clip)
        self.optimizer.step()
        self.updates += 1

    @rule(batch=GOOD, value=st.sampled_from([torch.nan, torch.inf, None]))
    def fail(self, batch, value):
        self.call(None if value is None else poisoned(batch, value))
        self.skipped += 1

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            sf.save(self.state, folder)
            self.state = sf.load(folder, self.step.init(self.model))

    @invariant()
    def it_is_the_plain_loop(self):
        assert_holds(self.state, self.model)
        assert self.state.counters[1:] == (self.updates, self.skipped)


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=15, stateful_step_count=10)
