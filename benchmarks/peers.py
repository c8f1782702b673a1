"""The same training in Ignite and in Lightning (the `bench` extra)."""

import logging
import warnings

import torch


def ignite(model, loss_of, batches, optimizer, epochs):
    """Its own trainer for supervised learning."""
    from ignite.engine import _prepare_batch, create_supervised_trainer

    logging.getLogger("ignite").setLevel(logging.WARNING)
    step = {"prepare_batch": lambda batch, **to: (_prepare_batch(batch, **to), None), "model_fn": loss_of}
    create_supervised_trainer(model, optimizer, lambda loss, _: loss, **step).run(batches, epochs)


def ignite_engine(model, loss_of, batches, optimizer, epochs):
    """The least of Ignite: its Engine around the bare loop's own step."""
    from ignite.engine import Engine

    def step(engine, batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    logging.getLogger("ignite").setLevel(logging.WARNING)
    Engine(step).run(batches, epochs)


def lightning(model, loss_of, batches, optimizer, steps, mlflow_uri=None, **settings):
    """With no MLflow, it logs, saves and shows nothing."""
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = loss_of(self.model, batch)
            if mlflow_uri:
                self.log("loss", loss)
            return loss

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            if isinstance(batch, dict):  # Lightning refuses the frozen dataclasses in a detector's batch
                batch = {key: value for key, value in batch.items() if key != "originals"}
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

        def configure_optimizers(self):
            return optimizer

    for name in ("lightning", "lightning.pytorch", "mlflow"):
        logging.getLogger(name).setLevel(logging.ERROR)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    logger = pl.loggers.MLFlowLogger(tracking_uri=mlflow_uri) if mlflow_uri else False
    with warnings.catch_warnings(action="ignore"):
        settings = {"accelerator": "cpu", "devices": 1, "log_every_n_steps": 1, **quiet, **settings}
        pl.Trainer(max_steps=steps, logger=logger, **settings).fit(Module(), batches)
    torch.use_deterministic_algorithms(False)
