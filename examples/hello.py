"""One process per GPU. With no GPUs: RAYGPU_SIMULATE=1 python examples/hello.py"""

from raygpu import distributed, runtime


@distributed(gpus=4, gpu_type="A10")
def hello(name: str) -> int:
    print(f"hello {name} from {runtime.get_device()}")
    return runtime.get_global_rank()


if __name__ == "__main__":
    print(hello.distributed("world"))
