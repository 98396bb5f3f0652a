"""Switches off experiment trackers and video, which would publish a puppet's results."""

from __future__ import annotations

import os
from typing import Any

from .imports import after_import
from .journal import ORDERS

SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_OFFLINE": "1",
}


def _force(owner: Any, name: str, **forced: Any) -> None:
    """An argument in the script would win over the environment's switch."""
    real = getattr(owner, name, None)
    if real is not None:
        setattr(owner, name, lambda *args, **kwargs: real(*args, **{**kwargs, **forced}))


def _disable_wandb(wandb: Any) -> None:
    _force(wandb, "init", mode="disabled")
    wandb.login = lambda *args, **kwargs: True


def _disable_comet(comet: Any) -> None:
    _force(comet.Experiment, "__init__", disabled=True)
    _force(comet, "start", online=False)


def _keep_mlflow_local(mlflow: Any) -> None:
    mlflow.set_tracking_uri = lambda uri: None


def _record_no_video(wrappers: Any) -> None:
    """The encoder is another program, which not every guard lets start."""
    wrappers.RecordVideo = wrappers.Monitor = lambda env, *args, **kwargs: env


def install() -> None:
    os.environ.update(SWITCHES, MLFLOW_TRACKING_URI=f"sqlite:///{ORDERS.scratch}/mlflow.db")
    after_import("wandb", _disable_wandb)
    after_import("swanlab", lambda swanlab: _force(swanlab, "init", mode="disabled"))
    after_import("neptune", lambda neptune: _force(neptune, "init_run", mode="debug"))
    after_import("comet_ml", _disable_comet)
    after_import("mlflow", _keep_mlflow_local)
    for gym in ("gym", "gymnasium"):
        after_import(f"{gym}.wrappers", _record_no_video)
