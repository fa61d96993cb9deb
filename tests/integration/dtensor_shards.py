"""Run by dtensor_ranks.py: each rank works on its own shard, and the results are the whole's.

Two ranks make meshes of two dimensions with one of size 1. With `--nproc-per-node 4`, this file
runs the same comparisons on a mesh of 2 by 2.
"""

import itertools
import math

import pytest
import torch
from dtensor_meters import Traffic
from memory import allocations, peak
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import torchreparam as tr

UNCHECKED = {"validate_args": False}


def spread(tensor, mesh, *cuts):
    """A cut counts from the end. None, or a dimension that the tensor lacks, replicates it."""
    placements = [
        Shard(tensor.dim() + cut) if cut and -cut <= tensor.dim() else Replicate() for cut in cuts
    ]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def derivatives(function, arguments, seed, order):
    """The results, and the gradients of a loss that leaves out those that are not finite. Each
    further order takes the last gradients for its results."""
    torch.manual_seed(seed)
    found = outputs = list(function(*arguments))
    learned = [each for each in arguments if each.requires_grad]
    for left in reversed(range(order)):
        loss = 0
        for each in map(whole, outputs):
            if each.requires_grad:
                upstream = torch.arange(each.numel()).view(each.shape).add(1).cos()
                loss = loss + (each * upstream).masked_fill(~each.isfinite(), 0).sum()
        outputs = torch.autograd.grad(loss, learned, create_graph=left > 0)
        found = [*found, *outputs]
    return [whole(each) for each in found]


def compare(function, arguments, mesh, cuts, order=1, reference=None):
    """The second rank has another seed, and must still end up with the first one's draws."""
    sharded = [spread(each, mesh, *cuts) for each in arguments]
    found = derivatives(function, sharded, distributed.get_rank(), order)
    expected = derivatives(reference or function, arguments, 0, order)
    shown = [(*each.shape, each.dtype) for each in arguments]
    name = f"{function.__name__} of {shown}, cut at {cuts} over {mesh.shape}, {tr.backend()}"
    torch.testing.assert_close(found, expected, equal_nan=True, msg=lambda text: f"{name}: {text}")


def randn(*shape, dtype=torch.float64, count=2):
    generator = torch.Generator().manual_seed(math.prod(shape))
    values = torch.randn(count, *shape, dtype=torch.float64, generator=generator)
    return [each.to(dtype, copy=True).requires_grad_() for each in values]


def draws(loc, log_scale):
    normal = tr.Independent(tr.Normal(loc, log_scale=log_scale), 1)
    value, log_prob = normal.rsample_and_log_prob((2,), path_only=True)
    (through_draw,) = torch.autograd.grad(whole(log_prob).sum(), value, retain_graph=True)
    return (
        *(value, log_prob, through_draw, normal.entropy()),
        *normal.rsample_and_log_prob((2,), noise="antithetic"),
        *tr.Laplace(loc[:1], tr.Softplus(log_scale)).rsample_and_log_prob(),
        tr.Normal(loc, 2.0).log_cdf(log_scale),
    )


def sums_over_events(loc, log_scale):
    return tr.Independent(tr.Normal(loc, log_scale=log_scale), 1).rsample_and_log_prob()


def check_elementwise(mesh, cuts):
    compare(draws, randn(3, 5), mesh, cuts, order=2)
    compare(draws, randn(1, 1), mesh, cuts)  # a rank has nothing
    compare(draws, randn(3, 701), mesh, cuts)
    compare(sums_over_events, randn(3, 701, dtype=torch.bfloat16), mesh, cuts)


def picks_for(logits, *draws):
    """An ordinary tensor, with the first and the last class among its values."""
    *batch, classes = logits.shape
    index = torch.arange(math.prod((*draws, *batch))).view((*draws, *batch))
    return torch.where(index % 3 == 1, classes - 1, index * 37 % classes)


def scores(p_logits, q_logits):
    p, q = (tr.Categorical(logits=each, **UNCHECKED) for each in (p_logits, q_logits))
    return (
        *p.log_prob_and_entropy(picks_for(p_logits)),
        *(q.log_prob(picks_for(q_logits, 11)), q.entropy(), tr.kl_divergence(p, q)),
    )


def textbook_scores(p_logits, q_logits):
    p, q = p_logits.log_softmax(-1), q_logits.log_softmax(-1)
    many = picks_for(q, 11).unsqueeze(-1)
    return (
        *(p.gather(-1, picks_for(p).unsqueeze(-1))[..., 0], -(p.exp() * p).sum(-1)),
        q.expand(11, *q.shape).gather(-1, many)[..., 0],
        *(-(q.exp() * q).sum(-1), (p.exp() * (p - q)).sum(-1)),
    )


def one_score_of_each(a, b, c, d):
    """So that each gradient is rounded once."""
    a, b, c, d = (tr.Categorical(logits=each) for each in (a, b, c, d))
    return *a.log_prob_and_entropy(a.sample()), *b.sample_and_log_prob(), tr.kl_divergence(c, d)


def classes(p_logits, q_logits):
    p = tr.Categorical(logits=p_logits)
    wider = tr.Categorical(logits=q_logits[:1])
    return (
        *(p.sample(), *p.sample_and_log_prob((2, 5)), p.mode),
        *(wider.log_prob(p.sample((2,))), wider.expand(p.batch_shape).sample()),
        *tr.multinomial(logits=q_logits, num_samples=3, replacement=True),
        *tr.Categorical(q_logits.exp()).sample_and_log_prob(),
    )


def many_draws(*logits):
    return [each for x in logits for each in tr.Categorical(logits=x).sample_and_log_prob((50,))]


def with_options(p_logits, q_logits, learned):
    """The first row keeps no class of the second half."""
    count, value = p_logits.shape[-1], picks_for(p_logits)
    mask = torch.arange(3 * count).view(3, count) % 5 != 2
    mask[0, count // 2 :] = False
    temperature = learned.square().sum(-1) + 0.5
    p = tr.Categorical(logits=p_logits, mask=mask, temperature=0.7, dtype=torch.float64)
    q = tr.Categorical(logits=q_logits, temperature=temperature)
    both = tr.Categorical(logits=q_logits, temperature=temperature, mask=p_logits > -0.5)
    return (
        *p.log_prob_and_entropy(value.masked_fill(value == count - 1, -100), ignore_index=-100),
        *(*p.sample_and_log_prob((4,)), p.mode, *q.log_prob_and_entropy(value)),
        *(tr.kl_divergence(p, q), tr.kl_divergence(both, q), both.log_prob(both.sample())),
    )


def with_filters(logits):
    nucleus = tr.Categorical(logits=logits, top_p=0.8, top_k=torch.tensor([2, 50, 9]))
    index, log_prob = nucleus.sample_and_log_prob()
    among = torch.tensor([0, 2, -1, logits.shape[-1] - 1])
    listed = tr.Categorical(logits=logits, among=among, mask=logits != 0)
    tied = logits.clamp(max=0.1)
    some_greedy = tr.Categorical(logits=tied, temperature=torch.tensor([0, 1.0, 0]))
    greedy = tr.Categorical(logits=tied, temperature=0).sample()
    return index, log_prob, listed.entropy(), greedy, *some_greedy.sample_and_log_prob()


def awkward_rows(count):
    """Rows with a masked shard, a huge offset, or nothing that a loss could use."""
    (p, q), half = (each.detach() for each in randn(12, count)), (count + 1) // 2
    p[0, :half] = q[0, :half] = p[1, half:] = q[2, half:] = -math.inf
    p[3, :half] = q[3, :half] = p[4] = torch.finfo(torch.float64).min
    p[5] += 1e12
    p[6, half:] -= 2000
    q[6, half:] = -math.inf  # p's probability there is 0 in any dtype
    p[7], p[8, -1], p[9, 0], q[10], q[11, -1] = -math.inf, math.nan, math.inf, -math.inf, math.nan
    return [p.requires_grad_(), q.requires_grad_()]


def check_rows(mesh, cuts):
    # A shard of up to 64 classes goes by plain torch: 129 gives one rank each way.
    for shape in (3, 1), (2, 3, 5), (3, 129), (1, 1201):
        compare(scores, randn(*shape), mesh, cuts, reference=textbook_scores)
        compare(classes if shape[-1] > 1 else many_draws, randn(*shape), mesh, cuts)
    broadcast = [randn(3, 301)[0], randn(301)[0]]
    compare(scores, broadcast, mesh, cuts, reference=textbook_scores)
    compare(scores, broadcast[::-1], mesh, cuts, order=3, reference=textbook_scores)
    for count, order in (7, 2), (301, 1):
        compare(with_options, [*randn(3, count), randn(3, 2)[0]], mesh, cuts, order)
        compare(with_filters, randn(3, count, count=1), mesh, cuts)
        compare(scores, awkward_rows(count), mesh, cuts)
    compare(many_draws, [awkward_rows(301)[0][:7].detach().requires_grad_()], mesh, cuts)
    for dtype in torch.float32, torch.bfloat16:
        compare(one_score_of_each, randn(3, 301, dtype=dtype, count=4), mesh, cuts)


def check_a_last_layer_that_is_sharded_by_class(mesh):
    def of_layer(hidden, weight):
        options = {"temperature": 0.7, "softcap": 3.0, "ignore_index": 0}
        return tr.linear_log_prob_and_entropy(hidden, weight, torch.arange(64) * 150, **options)

    hidden, weight = randn(64, 2)[0], randn(10001, 2)[0]
    sharded = spread(hidden, mesh, None), spread(weight, mesh, -2)
    torch.testing.assert_close(
        derivatives(of_layer, sharded, 0, 1), derivatives(of_layer, [hidden, weight], 0, 1)
    )
    with Traffic() as traffic:
        backward(of_layer(*sharded), sharded)
    assert traffic.bytes <= 500 + 32 * 8 * len(hidden), traffic.bytes


def check_that_a_seed_keeps_its_draws(mesh):
    """The numbers are those of release 0.1.0, where every rank made the whole draw."""
    normal, laplace, index, of_multinomial, next_of_each_rank = PINNED[tr.backend() == "torch"]
    loc = spread(torch.zeros(3, 25001), mesh, -1)
    logits = spread(torch.arange(3003.0).sin().view(3, 1001), mesh, -1)
    torch.manual_seed(7 + mesh.get_rank())
    for family, each, expected in (tr.Normal, loc, normal), (tr.Laplace, loc.double(), laplace):
        found = whole(family(each, 1.0).sample())[[0, 1, 2], [0, 12501, -1]]
        assert found.tolist() == pytest.approx(expected, abs=2e-6)
    assert whole(tr.Categorical(logits=logits).sample((2,))).tolist() == index
    assert whole(tr.multinomial(None, 2, True, logits=logits)[0]).tolist() == of_multinomial
    assert torch.randint(1000, ()) == next_of_each_rank[mesh.get_rank()]


PINNED = [
    (
        [3.030937, 2.174918, -0.985928],
        [-0.590197, 1.87827, -0.182194],
        [[58, 683, 199], [102, 924, 145]],
        [[875, 759], [577, 433], [558, 691]],
        [116, 795],
    ),
    (
        [-0.820135, 0.709689, 0.919109],
        [-0.569701, 1.171392, 1.17862],
        [[724, 0, 362], [479, 139, 959]],
        [[989, 279], [359, 223], [168, 752]],
        [17, 871],
    ),
]


def check_that_every_rank_raises(mesh, cut):
    """The flaw is in the last rank's shard alone."""
    for flaw in math.nan, math.inf, -math.inf:
        logits = torch.zeros(2, 200)
        logits[-1, slice(None) if flaw < 0 else -1] = flaw
        with pytest.raises(ValueError, match="logits"):
            tr.Categorical(logits=spread(logits, mesh, cut), validate_args=True)
        with pytest.raises(RuntimeError, match="row of logits"):
            tr.Categorical(logits=spread(logits, mesh, cut), **UNCHECKED).sample()
    weights = spread(torch.tensor([[1.0, 1], [1, -1]]), mesh, cut)
    with pytest.raises(RuntimeError, match="negative weight"):
        tr.Categorical(weights, **UNCHECKED).entropy()
    for is_checked, error in (True, ValueError), (False, RuntimeError):
        choice = tr.Categorical(weights.abs(), validate_args=is_checked)
        for value in torch.tensor([0, 2]), spread(torch.tensor([0, -1]), mesh, -1):
            with pytest.raises(error, match="value"):
                choice.log_prob(value)


def check_that_backward_sees_an_edit(mesh):
    loc, value = (
        spread(each, mesh, -1) for each in (torch.ones(4).requires_grad_(), torch.ones(4))
    )
    logits = loc * 1
    for edited, result in [
        (value, tr.Normal(loc, 1.0).log_prob(value)),
        (logits, tr.Categorical(logits=logits).entropy()),
    ]:
        edited.add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            result.sum().backward()


def backward(results, logits):
    return torch.autograd.grad(results, logits, [each.detach() for each in results])


def check_costs(mesh):
    rows, count = 64, 2**16
    value, is_plain = torch.zeros(rows, dtype=torch.int64), tr.backend() == "torch"

    def cost(step, cut, dtype):
        """The bytes sent, and in shards the peak of memory and the largest allocation."""
        x, y = (spread(torch.zeros(rows, count, dtype=dtype), mesh, cut) for _ in range(2))
        x.requires_grad_()
        with Traffic() as traffic, allocations() as sizes:
            step(x, y)
        return traffic.bytes, peak(sizes) / x.to_local().nbytes, max(sizes) / x.to_local().nbytes

    def of_scores(x, _):
        backward(tr.Categorical(logits=x).log_prob_and_entropy(value), x)

    def of_kl(x, y):
        backward([tr.kl_divergence(tr.Categorical(logits=x), tr.Categorical(logits=y))], x)

    def of_options(x, _):
        options = {"mask": torch.arange(count) > 9, "temperature": torch.full((rows,), 0.5)}
        choice = tr.Categorical(logits=x, dtype=torch.float32, **options)
        backward(choice.log_prob_and_entropy(value, ignore_index=-100), x)

    def of_draw(x, _):
        tr.Categorical(logits=x).sample()

    # The meter does see a gather.
    assert cost(lambda x, _: x.full_tensor(), -1, torch.bfloat16)[0] >= rows * count * 2
    start = 6000 if is_plain else 500  # the generator's state or the key, and flags
    dtype = torch.float32 if is_plain else torch.bfloat16
    for step, gradients in (of_scores, 1), (of_kl, 1), (of_options, 1), (of_draw, 0):
        sent, held, _ = cost(step, -1, dtype)
        assert sent <= start + 32 * 8 * rows, sent
        assert gradients <= held <= gradients + 0.5, held
    sent, held, _ = cost(of_draw, -2, dtype)
    assert sent <= start and held <= 0.5, (sent, held)
    for cut in -1, -2:
        sent, _, largest = cost(
            lambda x, y: backward(tr.Normal(x, log_scale=y).rsample_and_log_prob(), x),
            *(cut, torch.float32),
        )
        assert sent <= start and largest <= 1, (sent, largest)


def check_meshes(meshes):
    for mode, (mesh, cuts) in itertools.product(["native", "torch"], meshes):
        with tr.use_backend(mode):
            check_elementwise(mesh, cuts)
            check_rows(mesh, cuts)


def check_all(line):
    check_meshes([(line, [-1]), (init_device_mesh("cpu", (2, 1)), [-2, -1])])
    for mode in "native", "torch":
        with tr.use_backend(mode):
            check_that_a_seed_keeps_its_draws(line)
            check_that_every_rank_raises(line, -1)
            check_that_every_rank_raises(line, -2)
            check_that_backward_sees_an_edit(line)
            check_costs(line)
            check_a_last_layer_that_is_sharded_by_class(line)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    square = init_device_mesh("cpu", (2, 2))
    check_meshes([(square, cuts) for cuts in ([-2, -1], [-1, -1], [-1, None], [-2, -2])])
    print("all agree")
    distributed.destroy_process_group()
