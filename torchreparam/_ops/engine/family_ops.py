"""A family's ops, each made from the formula that has its method's name."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchreparam._ops.engine.domains import FRACTION, REAL, Domain
from torchreparam._ops.engine.elementwise import Op
from torchreparam._ops.engine.latents import Latents, Staged
from torchreparam._ops.engine.noise import NORMAL


class FamilyOps:
    """`formulas` is a module or an object, which must have `log_prob`, and `rsample` or `sample`.

    | formula | takes | gives |
    |---|---|---|
    | `rsample`, or `sample` if a draw has no gradient | the noise, the parameters | a draw |
    | `log_rsample` | as `rsample` | a draw's log |
    | `log_prob` | a value, the parameters | its log-prob |
    | `rsample_and_log_prob`, `sample_and_log_prob`, `path_only` | as `rsample` | both |
    | `through_draw`, which follows `path_only` | as `rsample`, then the draw | 0 |
    | `own_log_prob`, if a draw can saturate | as `rsample`, then the draw | both |
    | `cdf`, `log_cdf`, `icdf` | a value, or a probability; the parameters | that function |
    | `entropy` | the parameters that it names | the entropy |
    | `kl`, and `kl_of_scales` for no forms | parameters of p, then of q | the KL |

    `noise` is a kind of noise, or else `Latents`, which a formula takes after the parameters.
    An op whose formula is missing is None. `kl` gives another family's, where that is the same.
    `formulas.by_hand()`, if there is one, gives a `ByHand` for any of these names.
    """

    def __init__(
        self,
        family: str,
        formulas: Any,
        parameters: Mapping[str, Domain],
        noise: int | Latents,
        value: Domain = REAL,
        kl: Op | None = None,
    ) -> None:
        by_hand: Mapping[str, Any] = getattr(formulas, "by_hand", dict)()

        def op(method: str, domains: Mapping[str, Domain], **options: Any) -> Any:
            formula = getattr(formulas, method, None)
            options["by_hand"] = by_hand.get(method)
            return formula and Op(family, method, formula, domains, **options)

        def drawing(method: str, after: Mapping[str, Domain], **options: Any) -> Any:
            if isinstance(noise, int):
                return op(method, {**parameters, **after}, noise=noise, **options)
            found = op(method, {**parameters, **noise.domains, **after}, **options)
            return found and Staged(found, noise, len(parameters), method != "sample_and_log_prob")

        def named_by(method: str, known: Mapping[str, Domain]) -> dict[str, Domain]:
            code = getattr(getattr(formulas, method, None), "__code__", None)
            names = code.co_varnames[: code.co_argcount] if code else ()
            return {name: known[name] for name in names if name != "self"}

        self.parameters, self.value, self.noise = parameters, value, noise
        #: The place and the name of each positive parameter.
        self.positives = [
            (at, name) for at, name in enumerate(parameters) if parameters[name].is_positive
        ]
        #: Whether a caller may choose the noise. Each of the choices is Normal noise.
        self.takes_noise = noise == NORMAL
        draw = {"value": value}
        is_linear = getattr(formulas, "has_linear_draw", False)
        self.rsample: Op = drawing("rsample", {}, is_linear=is_linear)
        self.log_rsample: Op = drawing("log_rsample", {})
        self.sample: Op = drawing("sample", {}) or self.rsample
        self.log_prob: Op = op("log_prob", {"value": value, **parameters}, summed=0)
        self.cdf: Op = op("cdf", {"value": value, **parameters})
        self.log_cdf: Op = op("log_cdf", {"value": value, **parameters})
        self.icdf: Op = op("icdf", {"value": FRACTION, **parameters})
        self.rsample_and_log_prob: Op | None = drawing("rsample_and_log_prob", {}, summed=1)
        self.sample_and_log_prob: Op | None = drawing("sample_and_log_prob", {}, summed=1)
        sequel = drawing("through_draw", draw, summed=0)
        sequel = sequel.op if isinstance(sequel, Staged) else sequel
        self.path_only: Op | None = drawing("path_only", {}, sequel=sequel, summed=1)
        self.own_log_prob: Op | None = drawing("own_log_prob", draw, summed=1)

        of_entropy = named_by("entropy", parameters)
        self.entropy: Op | None = op("entropy", of_entropy, summed=0)
        self._entropy_places = [[*parameters].index(name) for name in of_entropy]
        pair = {f"{side}_{name}": each for side in "pq" for name, each in parameters.items()}
        unformed = op("kl_of_scales", named_by("kl_of_scales", pair), summed=0)
        self.kl: Op | None = kl or op("kl", named_by("kl", pair), summed=0, unformed=unformed)

    def for_entropy(self, *columns: Sequence[Any]) -> list[list[Any]]:
        """Of each list with an entry for each parameter, those of the entropy's arguments."""
        return [[column[at] for at in self._entropy_places] for column in columns]

    def drawing(self, method: str, is_scored: bool, path_only: bool) -> Op | None:
        """The op of `sample` or `rsample`, alone or with the log-prob."""
        if not is_scored:
            return self.sample if method == "sample" else self.rsample
        if method == "sample":
            return self.sample_and_log_prob
        return self.path_only if path_only else self.rsample_and_log_prob
