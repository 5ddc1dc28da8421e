"""What Ray Tune adds to a sweep: 8 trials, 2 at once, on reused actors, that do nothing."""

import tempfile
import time

from raygpu import ray_launch


@ray_launch(gpus=0, simulate=True, track=False)
def idle_sweep() -> float:
    began = time.perf_counter()
    from ray import tune

    def trial(config):
        for _ in range(25):
            tune.report({"loss": config["x"]})

    with tempfile.TemporaryDirectory() as storage:
        tune.Tuner(
            trial,
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(num_samples=8, max_concurrent_trials=2, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
    return time.perf_counter() - began


if __name__ == "__main__":
    print(f"{idle_sweep.distributed():.1f} s on a cluster that is already running")
