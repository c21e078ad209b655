"""Split nodes as real processes. A shape is a number of machines, and then flags."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product

from support.families import save_family
from support.fleet import router, wait_linked
from support.hybrids import save_hybrid
from support.lineages import save_lineage
from support.machines import machines
from support.models import assert_greedy, ids

SMALL = "--max-model-len=512", "--max-num-batched-tokens=32", "--max-num-seqs=8"
PATIENT = "--node-timeout=60"
MODELS = {
    "dense": lambda folder: save_family(folder, "llama3", num_hidden_layers=3),
    "windows": lambda folder: save_lineage(folder, "gpt_oss", num_hidden_layers=3),
    "latent": lambda folder: save_lineage(folder, "deepseek_v3", num_hidden_layers=3),
    "hybrid": lambda folder: save_hybrid(folder, "qwen3_5_moe_text"),
}
SAMPLED = {"temperature": 1, "seed": 7, "n": 2, "repetition_penalty": 1.2}
GRAMMAR = {"structured_outputs": {"regex": "[ab]{9}"}, "ignore_eos": False}


@contextmanager
def nodes(model, *roles_and_shapes, flags=(), env=None):
    """Their leaders, each with the number of its replicas."""
    with ExitStack() as stack:
        leaders = []
        for role, (count, *shape) in roles_and_shapes:
            own = *SMALL, "--rank-timeout=60", *shape, *flags
            leaders.append(stack.enter_context(machines(role, model, count, *own, env=env))[0])
            leaders[-1].replicas = 2 if "-dp=2" in shape else 1
        yield [each.wait_ready() for each in leaders]


@contextmanager
def front_of(model, *leaders, flags=()):
    with router(model, leaders, "--disaggregate=always", PATIENT, *flags) as front:
        wait_linked(front, sum(each.replicas for each in leaders))
        yield front


def answers(front, salt):
    """All at once, so that stages and replicas have several steps to share."""

    def ask(number):
        options = [{}, SAMPLED, GRAMMAR, {}][number]
        reply = front.complete(ids(70 + number, number), 20, cache_salt=salt, **options)
        return [choice["token_ids"] for choice in reply.json()["choices"]]

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(ask, range(4)))


def assert_shapes_agree(folder, name, prefills, decodes, transport, flags=(), env=None):
    """Each alone, and each pair in a hand-off, with the first shape and with transformers."""
    model, flags = MODELS[name](folder), [f"--kv-transport={transport}", *flags]
    roles = *product(["prefill"], prefills), *product(["decode"], decodes)
    with nodes(model, *roles, flags=flags, env=env) as leaders:
        expected = None
        for number, leader in enumerate(leaders):
            with front_of(model, leader) as front:
                alone = answers(front, f"alone {number}")
            expected = expected or alone
            assert alone == expected, roles[number]
            assert not leader.metric("batonkv_kernel_fallback"), leader.log()
        assert_greedy(model, ids(70), expected[0][0])
        for prefill, decode in product(leaders[: len(prefills)], leaders[len(prefills) :]):
            fetched = decode.prompt_tokens("fetched")
            with front_of(model, prefill, decode) as front:
                assert answers(front, prefill.url + decode.url) == expected
            handed_over = 4 * 64 if name == "hybrid" else 69 + 70 + 71 + 72
            assert decode.prompt_tokens("fetched") - fetched == handed_over
            assert decode.metric("batonkv_kv_transfer_blocks_total", transport=transport)
