"""An MLflow store's runs as a small file. The store's own schema is MLflow's to migrate."""

import json

import mlflow.artifacts
from mlflow.entities import Metric, Param

_PARENT = "mlflow.parentRunId"


def save(client, path):
    def described(run):
        run_id = run.info.run_id
        points = (p for key in run.data.metrics for p in client.get_metric_history(run_id, key))
        names = (file.path for file in client.list_artifacts(run_id) if file.path.endswith(".json"))
        return {
            "id": run_id,
            "status": run.info.status,
            "tags": run.data.tags,
            "params": run.data.params,
            "metrics": [[p.key, p.value, p.timestamp, p.step] for p in points],
            "files": {n: mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/{n}") for n in names},
        }

    experiment = client.get_experiment_by_name("raygpu").experiment_id
    runs = client.search_runs([experiment], order_by=["start_time"])
    path.write_text("".join(f"{json.dumps(described(run))}\n" for run in runs))


def restore(client, path):
    experiment = client.create_experiment(str(path), str(path.with_name("artifacts")))
    ids = {}
    for run in map(json.loads, path.read_text().splitlines()):
        tags = {key: ids[text] if key == _PARENT else text for key, text in run["tags"].items()}
        run_id = ids[run["id"]] = client.create_run(experiment, tags=tags).info.run_id
        metrics = [Metric(*point) for point in run["metrics"]]
        client.log_batch(run_id, metrics, [Param(*pair) for pair in run["params"].items()])
        for name, document in run["files"].items():
            client.log_dict(run_id, document, name)
        client.set_terminated(run_id, run["status"])
