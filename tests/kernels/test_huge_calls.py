"""A slip in a shape can ask for any amount of work: it can be interrupted, or says that it can't
allocate."""

import contextlib
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from torch.distributions import kl_divergence

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)


def expanded(*shape, fill=1.0):
    return torch.tensor(fill).expand(shape)


def normal(loc, scale=1.0):
    return tr.Independent(tr.Normal(loc, scale, validate_args=False), 1)


def categorical(logits):
    return tr.Categorical(logits=logits, validate_args=False)


def multinomial(logits):
    return tr.Multinomial(logits=logits, validate_args=False)


class RaisedByHandlerError(Exception):
    pass


@contextlib.contextmanager
def inside_native_calls(act):
    """Calls `act` from a signal handler, but only in the midst of a native call.

    Python would handle the signals of a whole call once, at its end. So a handler that finds the
    same instruction twice has been run by the call itself.
    """
    last, busy = None, False

    def handler(_, frame):
        nonlocal last, busy
        if busy:
            return
        before, last = last, (frame, frame.f_lasti)
        if before == last:
            busy = True
            act()
            busy = False

    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def stop():
    raise RaisedByHandlerError


def assert_usable():
    loc, value = torch.randn(300), torch.randn(200, 1)
    expected = torch.distributions.Normal(loc, 1.0).log_prob(value).sum(-1)
    torch.testing.assert_close(normal(loc).log_prob(value), expected)


# Each would take several seconds or more, and touches little memory before it is stopped.
N = 200_000
LONG_CALLS = {
    "log_prob": lambda: normal(torch.zeros(N)).log_prob(torch.zeros(N, 1)),
    "one_sum": lambda: normal(expanded(N * N)).log_prob(expanded(N * N)),
    "entropy": lambda: normal(expanded(N, N), expanded(N, N)).entropy(),
    "kl": lambda: kl_divergence(normal(torch.zeros(N)), normal(expanded(N, N))),
    "validation": lambda: tr.Normal(expanded(N, N), 1.0),
    "short_rows": lambda: tr.Categorical(logits=expanded(N, N // 20, 5)),
    "long_rows": lambda: categorical(expanded(N, N)).entropy(),
    "rows_under_a_tile": lambda: tr.Categorical(logits=expanded(N, 500, 256)),
    "few_rows": lambda: categorical(expanded(7, 10**9)).entropy(),
    "row_draws": lambda: categorical(expanded(N, N)).sample(),
    "short_kl": lambda: kl_divergence(*[categorical(expanded(N, 500, 32))] * 2),
    "long_kl": lambda: kl_divergence(*[categorical(expanded(N, N))] * 2),
    "kl_under_a_tile": lambda: kl_divergence(*[categorical(expanded(N, 100, 256))] * 2),
    "short_counts": lambda: multinomial(torch.zeros(64)).log_prob(expanded(N, 50, 64)),
    "distinct": lambda: tr.multinomial(expanded(N // 50, N), 2),
    "counts": lambda: multinomial(torch.zeros(N)).log_prob(expanded(N // 50, N)),
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_what_a_signal_handler_raises_stops_a_long_call(name, threads):
    with pytest.raises(RaisedByHandlerError), inside_native_calls(stop):
        LONG_CALLS[name]()
    assert torch.is_grad_enabled()
    assert_usable()


def leaf(*shape):
    return torch.zeros(shape, requires_grad=True)


LONG_GRAPHS = {
    "log_prob": lambda n: normal(leaf(2**20), leaf(1).exp()).log_prob(torch.zeros(8 * n, 1)),
    "short_kl": lambda n: kl_divergence(categorical(leaf(n, 1, 32)), categorical(leaf(2**15, 32))),
    "long_kl": lambda n: kl_divergence(categorical(leaf(n, 1, 2048)), categorical(leaf(512, 2048))),
    "counts": lambda n: multinomial(leaf(2**14)).log_prob(expanded(256 * n, 2**14, fill=0.0)),
}


@pytest.mark.parametrize("name", LONG_GRAPHS)
def test_it_stops_a_long_backward(name):
    torch.set_num_threads(1)

    def ever_longer():  # since forward has to end, and machines differ
        for doublings in range(6):
            loss = LONG_GRAPHS[name](64 << doublings).sum()
            with inside_native_calls(stop):
                loss.backward()

    with pytest.raises(RaisedByHandlerError):
        ever_longer()
    assert torch.is_grad_enabled()
    assert_usable()


def test_a_handler_that_returns_may_use_the_kernels_and_changes_no_bit(threads):
    dist, calls = normal(torch.randn(2**20)), []

    def act():
        calls.append(time.monotonic())
        assert_usable()

    for doublings in range(8):
        value = torch.randn(512 << doublings, 1)
        calls.clear()
        with inside_native_calls(act):
            found = dist.log_prob(value)
        if len(calls) >= 3:  # The last may be Python's own, once the call has ended.
            break
    assert torch.equal(found, dist.log_prob(value))
    assert calls[1] - calls[0] >= 0.1  # the loop takes the GIL no more often than that


def run_script(source):
    run = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_ctrl_c_stops_a_slip_that_would_take_hours():
    assert "stopped" in run_script("""
        import os, signal, threading, torch, torchreparam as tr
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with tr.use_backend("native"):
            dist = tr.Independent(tr.Normal(torch.zeros(10**7), 1.0), 1)
            value = torch.zeros(10**7, 1)
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                dist.log_prob(value)
            except KeyboardInterrupt:
                print("stopped")
    """)


# No address space holds scratch for 2**54 classes, and no std::vector can have 2**61 doubles.
TOO_WIDE = {
    "validation": lambda rows: tr.Categorical(logits=rows),
    "entropy": lambda rows: categorical(rows).entropy(),
    "draw": lambda rows: categorical(rows).sample(),
    "distinct": lambda rows: tr.multinomial(rows, 2),
    "kl": lambda rows: kl_divergence(categorical(rows), categorical(rows)),
    "counts": lambda rows: multinomial(rows).log_prob(rows),
}


@pytest.mark.parametrize(
    ("name", "shape"), [*((name, (16, 2**54)) for name in TOO_WIDE), ("counts", (2, 2**61))]
)
def test_scratch_that_cannot_be_allocated_says_so(name, shape, threads):
    with pytest.raises(RuntimeError, match=f"can't allocate memory.*{shape[-1]}"):
        TOO_WIDE[name](expanded(*shape))
    assert_usable()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on the address space")
def test_so_does_scratch_in_backward():
    assert "can't allocate memory for the scratch" in run_script("""
        import resource, torch, torchreparam as tr
        logits = torch.zeros(2**23, requires_grad=True)
        with tr.use_backend("native"):
            loss = tr.Multinomial(logits=logits, validate_args=False).log_prob(torch.zeros(2**23))
            tr.Normal(logits[:1], 1.0).rsample().backward()  # starts the engine
            held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (held + logits.nbytes * 3 // 2,) * 2)
            try:
                loss.backward()
            except RuntimeError as error:
                print(error)
    """)
