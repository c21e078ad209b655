"""`make gpu-check`: what only a GPU can prove, in stages, the most telling first.

It changes nothing in the Python that runs it: what that lacks goes from the kit to a folder.
"""

import argparse
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from kit import KIT, PROJECT, ROOT, requirements

SITE = ROOT / "build" / "gpu-site"
SPEED, RANKS = "speed", "ranks"  # the benchmark, and the stage for several GPUs
STAGES = {
    "engine": ["gpu/test_gpu_engine", "gpu/test_graphs", "gpu/test_gpu_adapters"],
    SPEED: [],
    "kernels": [
        *("gpu/test_triton_kernels", "gpu/test_selfcheck", "gpu/test_flash_attention"),
        *("gpu/test_tuning", "gpu/test_low_rank_products", "kernels/test_family_kernels"),
        "engine/test_small_sums",
    ],
    "serving": ["gpu/test_gpu_serving", "gpu/test_staging", "gpu/test_device_transfer"],
    RANKS: ["gpu/test_gpu_ranks"],
    "products": ["gpu/test_quantized_products", "kernels/test_fp8_kv_kernels"],
    "caches": ["gpu/test_gpu_caches", "gpu/test_hybrid_triton", "gpu/test_latent_triton"],
    "weights": ["gpu/test_gpu_weights"],
    "drafters": ["gpu/test_gpu_drafters"],
}
_ABOUT = """
import json, numpy, torch, transformers, triton
from batonkv.engine.execution.gpu import choose_device
from batonkv.engine.settings import EngineSettings
choose_device(EngineSettings())
gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
versions = {each.__name__: each.__version__ for each in (torch, triton, transformers, numpy)}
print(json.dumps(versions | {"gpus": gpus}))
"""


def install():
    """Once for each kit and Python."""
    about, version = KIT / "kit.json", PROJECT["version"]
    key = f"{sys.executable} {ROOT} {version} {about.exists() and about.stat().st_mtime_ns}"
    if (done := SITE / "installed").exists() and done.read_text() == key:
        return
    shutil.rmtree(SITE, ignore_errors=True)
    if wheels := _missing_wheels(json.loads(about.read_text())) if about.exists() else []:
        _pip("--no-deps", "--no-compile", "--target", SITE, *wheels)
    # The checkout's root is the package. Installing it would build C++ that a GPU does not use.
    (SITE / "batonkv").mkdir(parents=True)
    (SITE / "batonkv" / "__init__.py").write_text(f"__path__ = [{str(ROOT)!r}]\n")
    (info := SITE / f"batonkv-{version}.dist-info").mkdir()  # a split node asks for its release
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: batonkv\nVersion: {version}\n")
    done.write_text(key)


def _missing_wheels(about):
    if about["python"] != (ours := "{}.{}".format(*sys.version_info)):
        raise SystemExit(
            f"The kit is for Python {about['python']}: make gpu-kit KIT=--python={ours}"
        )
    plan = json.loads(_pip("--dry-run", "--report=-", "--find-links", KIT, *requirements()))
    there = {each.name.replace("-", "_") for each in importlib.metadata.distributions()}
    alone = [w for w in (KIT / "alone").iterdir() if w.name.split("-")[0] not in there]
    return [each["download_info"]["url"] for each in plan["install"]] + alone


def _pip(*arguments):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", *arguments]
    if (ended := subprocess.run(command, stdout=subprocess.PIPE)).returncode:
        raise SystemExit("pip could not install from the kit")
    return ended.stdout


def run_stage(command, log, limit_s, env):
    """How it ended. Its output goes to `log` and to ours, line by line."""
    both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **both)

    def copy():
        with log.open("w", buffering=1) as file:
            for line in process.stdout:
                file.write(line)
                print(line, end="", flush=True)

    (copying := threading.Thread(target=copy, daemon=True)).start()
    try:
        return "failed" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then explains the failures so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        return "timed out"
    finally:
        with suppress(ProcessLookupError):  # or what it has left would hold the GPU
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copying.join(5)


def command_of(stage, out):
    if stage == SPEED:
        return [sys.executable, "-P", "-m", "batonkv.bench.gpu", "--json", out / "speed.json"]
    # The time goes into compiling. Each worker takes about 1 GiB of the GPU.
    workers = min(max(len(os.sched_getaffinity(0)) * 3 // 4, 1), 12)
    options = [f"--numprocesses={workers}", "--dist=worksteal", "--max-worker-restart=20"]
    shown = "fEsP" if stage == RANKS else "fEs"  # P shows the sums' times, which a test prints
    options += ["-m", "", "-v", f"-r{shown}", "--tb=short", f"--junitxml={out / stage}.xml"]
    return [
        sys.executable,
        "-P",
        "-m",
        "pytest",
        *options,
        *(f"tests/{f}.py" for f in STAGES[stage]),
    ]


def _counts(report):
    """So that a stage whose tests were all skipped does not look like proof."""
    if not report.exists():
        return {}
    suite = ElementTree.parse(report).find("testsuite")
    return {name: int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")}


def _result(stage, out, limit_s, env):
    (report := out / f"{stage}.xml").unlink(missing_ok=True)
    start, command = time.monotonic(), command_of(stage, out)
    result = {"outcome": run_stage(command, out / f"{stage}.log", limit_s, env)}
    result |= {"seconds": round(time.monotonic() - start)} | _counts(report)
    report.unlink(missing_ok=True)
    return result


def run_stages(stages, out, limit_s, env, about):
    """Whether none has failed. The summary keeps what earlier runs found of other stages."""
    summary = out / "summary.json"
    results = json.loads(summary.read_text())["stages"] if summary.exists() else {}
    for stage in stages:
        print(f"\n=== {stage}", flush=True)
        if stage == RANKS and len(about["gpus"]) == 1:
            results[stage] = {"outcome": "skipped", "because": "it needs two GPUs"}
        else:
            results[stage] = _result(stage, out, limit_s, env)
        summary.write_text(json.dumps(about | {"stages": results}, indent=2))
    print(f"\n{', '.join(about['gpus']) or 'No GPU: this was a rehearsal'}. Results are in {out}")
    for stage in stages:
        print(f"{stage:10}", ", ".join(f"{name} {value}" for name, value in results[stage].items()))
    return all(results[stage]["outcome"] in ("passed", "skipped") for stage in stages)


def _can_interpret(about):
    triton, numpy = ([*map(int, about[name].split(".")[:2])] for name in ("triton", "numpy"))
    return triton >= [3, 7] or numpy < [2, 4]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; all by default")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--seconds", type=float, default=280, help="for each stage")
    wanted = parser.parse_args()
    if unknown := [stage for stage in wanted.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(STAGES)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the stage ends with us
    install()
    paths = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    asked = subprocess.run([sys.executable, "-P", "-c", _ABOUT], env=env, stdout=subprocess.PIPE)
    if asked.returncode:
        raise SystemExit(f"{sys.executable} needs a working torch, Triton and transformers")
    print(about := json.loads(asked.stdout.splitlines()[-1]), flush=True)
    if not about["gpus"]:
        env["CUDA_VISIBLE_DEVICES"] = ""  # the tests then fork their nodes, which is much faster
        if not _can_interpret(about):
            print("This Triton's interpreter needs numpy below 2.4, so its tests will fail")
    (out := wanted.out.resolve()).mkdir(parents=True, exist_ok=True)
    sys.exit(not run_stages(wanted.stages or list(STAGES), out, wanted.seconds, env, about))


if __name__ == "__main__":
    main()
