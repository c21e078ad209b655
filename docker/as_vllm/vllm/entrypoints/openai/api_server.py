"""`python3 -m vllm.entrypoints.openai.api_server`, which older manifests run."""

import sys

from ..command import run

run(["serve", *sys.argv[1:]])
