"""The `vllm` command."""

import os
import sys

from batonkv.cli.main import main_as_vllm


def run(arguments: list[str]) -> None:
    if not os.environ.get("HF_HUB_CACHE"):  # a Dockerfile can empty a variable, but not unset it
        os.environ.pop("HF_HUB_CACHE", None)
    main_as_vllm(arguments)


if __name__ == "__main__":
    run(sys.argv[1:])
