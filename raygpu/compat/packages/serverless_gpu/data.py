"""Importable, so that the rest of a script runs. raygpu has no volume datasets."""


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"raygpu does not provide serverless_gpu.data.{name}. Read the files by their paths."
    )
