"""Lightning, which runs the forward and backward passes inside `step(closure)`."""

from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import samestep as ss
from tests.frameworks import workload
from tests.support import assert_agree, assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Module(lightning.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.net, self.build = workload.make_model(), build

    def training_step(self, batch, index):
        return workload.loss_of(self.net, batch)

    def configure_optimizers(self):
        optimizer = self.build(self.named_parameters())
        return [optimizer], [{"scheduler": workload.halving(optimizer), "interval": "step"}]


def fit(build, *, resume=None, max_epochs=1, logger=False, **arguments):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=max_epochs,
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )
    loader = DataLoader(workload.make_batches(), batch_size=None)
    trainer.fit(Module(build), loader, ckpt_path=resume, weights_only=True)
    return trainer


@pytest.mark.parametrize("name", workload.PAIRS)
def test_it_accumulates_clips_and_schedules(name):
    trainer = fit(workload.PAIRS[name][0], accumulate_grad_batches=2, gradient_clip_val=0.5)
    expected = workload.expected_weights(name, window=2, max_norm=0.5, scheduled=True)
    assert_agree(workload.weights_of(trainer.model), expected)


def test_it_unscales_and_clips_under_a_loss_scaler():
    def scaled(build):
        # The first scales overflow float16, so some steps are skipped.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
        trainer = fit(
            build, plugins=MixedPrecision("16-mixed", "cpu", scaler), gradient_clip_val=0.5
        )
        assert 2.0**12 < scaler.get_scale() < 2.0**17
        return workload.weights_of(trainer.model)

    assert_agree(*map(scaled, workload.PAIRS["sgd"]))


def test_it_refuses_to_clip_for_an_optimizer_that_does_its_own_skipping():
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fit(partial(ss.SGD, lr=0.1, skip_nonfinite=True), plugins=precision, gradient_clip_val=0.5)


def test_its_monitor_logs_the_rate(tmp_path):
    monitor = LearningRateMonitor("step", log_momentum=True)
    fit(
        workload.PAIRS["lars"][0],
        logger=CSVLogger(tmp_path),
        callbacks=monitor,
        log_every_n_steps=1,
    )
    assert monitor.lrs["lr-LARS"] == [0.3, 0.3, 0.15, 0.15, 0.075, 0.075]


@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_a_resumed_run_is_bit_equal(tmp_path, name):
    build = workload.PAIRS[name][0]
    fit(build).save_checkpoint(tmp_path / "first.ckpt")
    resumed = fit(build, max_epochs=2, resume=tmp_path / "first.ckpt")
    whole = fit(build, max_epochs=2)
    assert_identical(workload.weights_of(resumed.model), workload.weights_of(whole.model))
