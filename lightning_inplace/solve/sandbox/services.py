"""Keeps a trial from starting a run in an experiment tracker."""

import os
from pathlib import Path

from lightning_inplace.solve.sandbox.outcome import Stopped, stop
from lightning_inplace.solve.sandbox.wrapping import with_argument, wrap

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
}


def switch_off(scratch: str) -> None:
    store = Path(scratch, "mlruns").as_uri()  # MLflow has no off switch, and scripts read back from it
    os.environ.update(_SWITCHES, MLFLOW_TRACKING_URI=store)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # the new store has neither
        os.environ.pop(name, None)

    # Arguments outrank the variables.
    wrap("wandb:init", lambda original, *args, **kwargs: original(*args, **kwargs | {"mode": "disabled"}))
    wrap("wandb:login", lambda *_, **__: True)
    sweep = Stopped("The script runs a W&B sweep, which needs the server. Give `solve` a single training run.")
    for name in ("sweep", "agent"):
        wrap(f"wandb:{name}", lambda *_, **__: stop(sweep))
    for name in (
        "_tracking_service.utils:get_tracking_uri",
        "_tracking_service.utils:_resolve_tracking_uri",
        "_model_registry.utils:_resolve_registry_uri",
    ):
        wrap(f"mlflow.tracking.{name}", lambda *_, **__: store)
    wrap(
        "mlflow.store.tracking.file_store:FileStore.create_experiment",
        with_argument(2, "artifact_location", lambda _: None),  # it may be a bucket
    )
